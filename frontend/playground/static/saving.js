// Keeps the conversation, the draft, the settings and what can be undone.
//
// Each tab has its own copy in sessionStorage, so tabs never overwrite each other. A new tab starts
// from the copy in localStorage, which is that of the tab that changed last. Both are synchronous,
// so the last word can be written as the page closes.

import { Attachment } from "./attachment.js";
import { answeredTurns, showTurns, waitingQuestion } from "./chat.js";
import { draft, joinDrafts, restoreDraft } from "./composer.js";
import { byId } from "./dom.js";
import { sweepImages } from "./image-store.js";
import { fieldValues, setFieldValues } from "./settings.js";
import { withStorage } from "./storage.js";
import { Turn } from "./turn.js";
import { allRemovals, setRemovals } from "./undo.js";

const STORAGE_KEY = `vergence-chat:${location.pathname}`;
const SAVE_INTERVAL_MS = 1000;
const SWEEP_INTERVAL_MS = 3600_000;

const written = { sessionStorage: undefined, localStorage: undefined };

export function setUpSaving() {
  const read = (name) => withStorage(name, (storage) => storage.getItem(STORAGE_KEY));
  restore(read("sessionStorage") ?? read("localStorage"));
  written.localStorage = JSON.stringify(state()); // opening a tab is no change
  save();
  sweep();
  setInterval(save, SAVE_INTERVAL_MS);
  setInterval(sweep, SWEEP_INTERVAL_MS);
  addEventListener("visibilitychange", save); // a phone may discard a hidden tab with no event
  addEventListener("pagehide", save);
  addEventListener("beforeunload", (event) => {
    const isSafe = save() && imagesInUse().every((image) => image.storage !== "storing");
    if (!isSafe && hasContent()) event.preventDefault();
  });
}

function state() {
  const waiting = waitingQuestion();
  return {
    fields: fieldValues(),
    turns: answeredTurns(),
    draft: waiting ? joinDrafts(waiting, draft()) : draft(),
    removals: allRemovals(),
  };
}

function imagesInUse() {
  const current = state();
  return [current, ...current.removals].flatMap(({ turns = [], draft }) => [
    ...turns.flatMap((turn) => turn.question.images),
    ...(draft?.images ?? []),
  ]);
}

function hasContent() {
  const { fields, turns, draft } = state();
  return Boolean(fields.system || turns.length || draft.text || draft.images.length);
}

/** Returns whether the browser has taken everything, and warns if it has not. */
function save() {
  const text = JSON.stringify(state());
  for (const name in written) {
    if (written[name] === text) continue;
    withStorage(name, (storage) => {
      storage.setItem(STORAGE_KEY, text);
      written[name] = text;
    });
  }
  const isKept =
    Object.values(written).every((copy) => copy === text) &&
    imagesInUse().every((image) => image.storage !== "failed");
  byId("unsaved").hidden = isKept || !hasContent();
  return isKept;
}

function restore(text) {
  const images = new Map(); // a retried turn and its replacement share their images
  const imageFrom = (saved) => {
    if (!images.has(saved.id)) images.set(saved.id, Attachment.restore(saved));
    return images.get(saved.id);
  };
  const revive = (name, value) => {
    if (name === "images") return value.map(imageFrom);
    return name === "turns" ? value.map(Turn.restore) : value;
  };
  if (!text) return;
  try {
    const saved = JSON.parse(text, revive);
    setFieldValues(saved.fields);
    showTurns(saved.turns);
    restoreDraft(saved.draft);
    setRemovals(saved.removals);
  } catch (error) {
    console.warn("The saved chat cannot be read.", error); // the page must still start
  }
}

function sweep() {
  sweepImages(imagesInUse().map((image) => image.id)).catch(() => {}); // the next sweep may work
}
