// Makes a double-click on a button one action. The first click often moves the page, so the second
// would press whatever came to lie under the pointer.

const DOUBLE_TAP_MS = 350;
const DOUBLE_TAP_PX = 24;

let pressed; // the latest click, if it pressed a button
let touching = false;

export function ignoreSecondClicks() {
  addEventListener("pointerdown", (event) => (touching = event.pointerType === "touch"), true);
  addEventListener("mousedown", ignoreIfSecond, true); // which would move the focus, or select text
  addEventListener("click", onClick, true);
}

function onClick(event) {
  if (!event.detail) return; // from the keyboard or a script
  ignoreIfSecond(event);
  if (!event.defaultPrevented) pressed = event.target.closest("button") ? event : undefined;
}

function ignoreIfSecond(event) {
  if (!pressed || !(event.detail > 1 || isSecondTap(event))) return;
  event.preventDefault();
  event.stopPropagation();
}

/** Not every browser counts taps in `detail`. */
function isSecondTap({ timeStamp, x, y }) {
  const isNear = Math.hypot(x - pressed.x, y - pressed.y) < DOUBLE_TAP_PX;
  return touching && isNear && timeStamp - pressed.timeStamp < DOUBLE_TAP_MS;
}
