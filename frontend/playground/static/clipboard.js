// Copying, with a fallback for plain http, where navigator.clipboard is unavailable.

const CONFIRM_MS = 1500;

/** Copies the text, and shows success or failure on the button. */
export async function copy(text, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    copied = copyByCommand(text, button);
  }
  button.textContent = copied ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), CONFIRM_MS);
}

function copyByCommand(text, button) {
  const supply = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  addEventListener("copy", supply);
  getSelection().selectAllChildren(button); // some browsers copy only when there is a selection
  const copied = document.execCommand("copy");
  getSelection().removeAllRanges();
  removeEventListener("copy", supply);
  return copied;
}
