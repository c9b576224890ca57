// The conversation: sending, stopping, editing and retrying.

import { ApiError, streamChat } from "./api.js";
import { copy } from "./clipboard.js";
import { showCode } from "./code.js";
import { draft, filesRead, focusDraft, isEmpty, restoreDraft, takeDraft } from "./composer.js";
import { byId, notify } from "./dom.js";
import { scrollToEnd } from "./scroll.js";
import { imageDetail, requestFor, settingsAreValid, userMessage } from "./settings.js";
import { Turn } from "./turn.js";

const EXAMPLE = { text: "Hello!", images: [] };

let turns = [];
let running; // the AbortController of the answer that is streaming

export function countSentImages() {
  for (const turn of turns) turn.question.images.forEach((image) => image.count());
}

export function setUpChat() {
  byId("composer").onsubmit = async (event) => {
    event.preventDefault();
    await filesRead();
    if (!running && !isEmpty(draft()) && settingsAreValid()) ask(takeDraft());
  };
  byId("stop").onclick = () => running?.abort();
  addEventListener("keydown", (event) => {
    const escapeIsInUse = event.isComposing || document.querySelector("dialog[open]");
    if (event.key === "Escape" && !escapeIsInUse) running?.abort();
  });
  byId("new-chat").onclick = () => {
    running?.abort();
    turns = [];
    byId("transcript").replaceChildren();
    notify("");
    focusDraft();
  };
  byId("show-code").onclick = () => {
    if (!isEmpty(draft())) showCode(requestAfterTurns(draft()));
    else showCode(turns.at(-1)?.request ?? requestAfterTurns(EXAMPLE));
  };
}

function requestAfterTurns(question) {
  return requestFor([...turns.flatMap((turn) => turn.messages), userMessage(question)]);
}

/** A question that gets no answer at all goes back to the composer, so that nothing is lost. */
async function ask(question) {
  question.images.forEach((image) => image.count(imageDetail()));
  const turn = addTurn(question);
  const stop = new AbortController();
  let failure = "";
  notify("");
  setRunning(stop);
  try {
    for await (const chunk of streamChat(turn.request, stop.signal)) turn.add(chunk);
  } catch (error) {
    if (!stop.signal.aborted) failure = error instanceof ApiError ? error.message : String(error);
  }
  setRunning(undefined);
  if (turn.begun) {
    turn.end(failure);
  } else {
    restoreDraft(removeTurn(turn));
    notify(failure);
  }
}

function addTurn(question) {
  const turn = new Turn(question, requestAfterTurns(question));
  turn.find(".copy").onclick = ({ target }) => copy(turn.answer, target);
  turn.find(".code").onclick = () => showCode(turn.request);
  turn.find(".edit").onclick = () => restoreDraft(removeTurn(turn));
  turn.find(".retry").onclick = () => settingsAreValid() && ask(removeTurn(turn));
  turns.push(turn);
  byId("transcript").append(turn.node);
  scrollToEnd();
  return turn;
}

function removeTurn(turn) {
  if (turn.node.contains(document.activeElement)) focusDraft();
  turns = turns.filter((other) => other !== turn);
  turn.node.remove();
  return turn.question;
}

function setRunning(controller) {
  running = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) focusDraft();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}
