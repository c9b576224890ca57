// The conversation: sending, stopping, editing, retrying and clearing.

import { streamChat } from "./api.js";
import { imagesLoaded } from "./attachment.js";
import { copy } from "./clipboard.js";
import { showCode } from "./code.js";
import * as composer from "./composer.js";
import { byId } from "./dom.js";
import { explain } from "./explain.js";
import { notify } from "./notice.js";
import { scrollToEnd } from "./scroll.js";
import { currentSettings, imageDetail, requestFor, settingsAreValid } from "./settings.js";
import { Turn } from "./turn.js";
import { offerRedo, questionAnswered, recordRemoval, takeRedo, takeRemoval } from "./undo.js";

const EXAMPLE = { text: "Hello!", images: [] };

let turns = []; // those whose answer has begun
let running; // { turn, controller, retried }, where `retried` is the turn that it will replace

export const answeredTurns = () => turns;

/** The question that has left the composer and has no answer yet, if there is one. */
export const waitingQuestion = () => (isWaiting() && !running.retried ? running.turn.question : undefined);

const isWaiting = () => running !== undefined && !running.turn.begun;

export function countSentImages() {
  for (const turn of turns) turn.question.images.forEach((image) => image.count());
}

export function showTurns(shown) {
  if (byId("transcript").contains(document.activeElement)) composer.focusDraft();
  for (const turn of turns) if (!shown.includes(turn)) turn.node.remove();
  turns = shown;
  turns.filter((turn) => !turn.node.isConnected).forEach(appendTurn);
}

export function setUpChat() {
  byId("composer").onsubmit = async (event) => {
    event.preventDefault();
    await Promise.all([composer.filesRead(), imagesLoaded()]);
    if (running || composer.isEmpty(composer.draft()) || !settingsAreValid()) return;
    ask(composer.takeDraft());
  };
  byId("stop").onclick = () => finish();
  addEventListener("keydown", (event) => {
    const escapeIsInUse = event.isComposing || document.querySelector("dialog[open]");
    if (event.key === "Escape" && !escapeIsInUse) finish();
  });
  byId("new-chat").onclick = clear;
  byId("undo").onclick = undo;
  byId("redo").onclick = redo;
  byId("show-code").onclick = async () => {
    await imagesLoaded();
    const draft = composer.draft();
    const latest = running?.turn ?? turns.at(-1);
    if (composer.isEmpty(draft) && latest) showCode(requestOf(latest));
    else showCode(requestFor(currentSettings(), turns, composer.isEmpty(draft) ? EXAMPLE : draft));
  };
}

function appendTurn(turn) {
  turn.find(".copy").onclick = ({ target }) => copy(turn.answer, target);
  turn.find(".code").onclick = () => imagesLoaded().then(() => showCode(requestOf(turn)));
  turn.find(".edit").onclick = () => edit(turn);
  turn.find(".retry").onclick = async () => {
    await imagesLoaded();
    if (!running && turn === turns.at(-1) && settingsAreValid()) ask(turn.question, turn);
  };
  turn.appendTo(byId("transcript"));
}

const historyOf = (turn) => turns.slice(0, turn.index);

const requestOf = (turn) => requestFor(turn.settings, historyOf(turn), turn.question);

async function ask(question, retried) {
  question.images.forEach((image) => image.count(imageDetail()));
  const turn = new Turn({ index: retried?.index ?? turns.length, question, settings: currentSettings() });
  const controller = new AbortController();
  notify("");
  setRunning({ turn, controller, retried });
  if (retried) retried.setRetrying(true);
  else appendTurn(turn);
  scrollToEnd();
  let error;
  try {
    for await (const chunk of streamChat(requestOf(turn), controller.signal)) {
      if (controller.signal.aborted) break;
      turn.add(chunk);
      if (turn.begun && !turns.includes(turn)) accept(turn, retried);
    }
  } catch (caught) {
    error = caught;
  }
  if (!controller.signal.aborted) finish(error);
}

/** A turn joins the conversation, and replaces another, only once its answer has begun. */
function accept(turn, retried) {
  showTurns([...historyOf(turn), turn]);
  if (retried) recordRemoval({ label: "Answer replaced", index: turn.index, turns: [retried] });
  else questionAnswered(turn.question);
}

/** Ends the running request, if any. A new question with no answer goes back to the composer. */
function finish(error) {
  if (!running) return;
  const { turn } = running;
  const unanswered = waitingQuestion();
  const reason = error ? explain(error, turn, historyOf(turn)) : "";
  cancel();
  if (turn.begun) turn.end(reason);
  else notify(reason, { untilReady: error?.isOutage });
  if (unanswered) composer.restoreDraft(unanswered);
}

function cancel() {
  const { turn, controller, retried } = running;
  controller.abort();
  retried?.setRetrying(false);
  if (!turn.begun) turn.node.remove();
  setRunning(undefined);
}

function edit(turn) {
  showTurns(historyOf(turn));
  composer.restoreDraft(turn.question);
  recordRemoval({ label: "Answer removed", index: turn.index, turns: [turn], edited: true });
  notify("");
}

function clear() {
  const draft = waitingQuestion();
  if (draft) cancel();
  else finish();
  if (turns.length || draft) recordRemoval({ label: "Chat cleared", index: 0, turns, draft });
  showTurns([]);
  notify("");
  composer.focusDraft();
}

function undo() {
  const removal = takeRemoval();
  if (removal.turns) finish();
  if (removal.draft) composer.restoreDraft(removal.draft, removal.imageIndex);
  if (removal.turns) {
    const displaced = turns[removal.index];
    if (displaced) offerRedo(removal, displaced);
    reinstate(removal.index, removal.turns, removal.edited);
  }
  composer.focusDraft();
}

function redo() {
  finish();
  const { removal, displaced } = takeRedo();
  reinstate(removal.index, [displaced], Boolean(removal.draft));
  composer.focusDraft();
}

/** With `textIsInDraft`, the last turn's question had been put back in the composer. */
function reinstate(index, removed, textIsInDraft) {
  const { text, images = [] } = removed.at(-1)?.question ?? {};
  composer.withdraw({ text: textIsInDraft ? text : "", images });
  showTurns([...turns.slice(0, index), ...removed]);
  countSentImages();
  scrollToEnd();
  notify("");
}

function setRunning(request) {
  running = request;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) composer.focusDraft();
  // Stop has a place of its own, or a click that came just after the answer's end would send.
  byId("send").disabled = Boolean(running);
  byId("stop").hidden = !running;
}
