// What was removed, newest last, and the bar that offers to bring it back.
//
// A removal has a `label`, and either or both of these:
// - `turns`, which stood in the conversation from `index` on. With `edited`, the question of the
//   one turn went to the composer.
// - `draft`, text and images that belong in the composer, the images at `imageIndex`.

import { byId } from "./dom.js";

const MAX_REMOVALS = 20;

let removals = [];

export const allRemovals = () => removals;

export function setRemovals(list) {
  removals = list.slice(-MAX_REMOVALS);
  byId("undo-bar").hidden = !removals.length;
  byId("undo-label").textContent = removals.at(-1)?.label ?? "";
}

export const recordRemoval = (removal) => setRemovals([...removals, removal]);

export function takeRemoval() {
  const latest = removals.at(-1);
  setRemovals(removals.slice(0, -1));
  return latest;
}

/** The conversation has moved on, so only an edit that this question completes can be undone. */
export function questionAnswered(question) {
  const earlier = removals.filter((removal) => removal.turns);
  const { index, turns, edited } = earlier.pop() ?? {};
  setRemovals(edited ? [...earlier, { label: "Question replaced", index, turns, draft: question }] : []);
}
