// What was removed, newest last, and the bar that offers to bring it back.
//
// A removal has a `label`, and either or both of these:
// - `turns`, which stood in the conversation from `index` on. With `edited`, the question of the
//   one turn went to the composer.
// - `draft`, text and images that belong in the composer, the images at `imageIndex`.

import { byId } from "./dom.js";

const MAX_REMOVALS = 20;

let removals = [];
let undone; // { removal, displaced }, if the last step was an Undo that itself removed a turn

export const allRemovals = () => removals;

export function setRemovals(list) {
  removals = list.slice(-MAX_REMOVALS);
  undone = undefined;
  showBar();
}

export const recordRemoval = (removal) => setRemovals([...removals, removal]);

export function takeRemoval() {
  const latest = removals.at(-1);
  setRemovals(removals.slice(0, -1));
  return latest;
}

/** Undoing `removal` took away the turn `displaced`, which Redo can bring back. */
export function offerRedo(removal, displaced) {
  undone = { removal, displaced };
  showBar();
}

/** Returns what `offerRedo` was given, and makes its removal the next to undo again. */
export function takeRedo() {
  const latest = undone;
  recordRemoval(latest.removal);
  return latest;
}

/** The conversation has moved on, so only an edit that this question completes can be undone. */
export function questionAnswered(question) {
  const earlier = removals.filter((removal) => removal.turns);
  const { index, turns, edited } = earlier.pop() ?? {};
  setRemovals(edited ? [...earlier, { label: "Question replaced", index, turns, draft: question }] : []);
}

function showBar() {
  byId("undo-bar").hidden = !removals.length && !undone;
  byId("undo").hidden = !removals.length;
  byId("redo").hidden = !undone;
  byId("undo-label").textContent = removals.at(-1)?.label ?? "Earlier answer restored";
}
