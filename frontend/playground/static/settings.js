// The settings panel, and building a request from it and a conversation.

import { byId } from "./dom.js";
import { notify } from "./notice.js";

const NUMBERS = ["temperature", "max_tokens", "seed"];

const fields = byId("settings").elements;
let model;

export const imageDetail = () => fields.detail.value;

export const currentModel = () => model;

export function setModel(name) {
  model = name;
}

export const fieldValues = () => Object.fromEntries(new FormData(byId("settings")));

export function setFieldValues(values) {
  for (const field of fields) field.value = values[field.name] ?? field.value;
}

/** The label of the field that sets a parameter of the request, if one does. */
export const labelOf = (name) => fields.namedItem(name)?.labels[0].firstChild.textContent.trim();

/** Shows the first invalid field's error. Unchecked, a mistyped number would read as empty. */
export function settingsAreValid() {
  const wrong = [...fields].find((field) => !field.validity.valid);
  if (wrong) notify(`${labelOf(wrong.name)}: ${wrong.validationMessage}`);
  return !wrong;
}

/** Empty fields are left out, so that the server's defaults apply. */
export function currentSettings() {
  const given = NUMBERS.filter((name) => fields[name].value !== "");
  return {
    model,
    system: fields.system.value.trim() ? fields.system.value : "",
    sampling: Object.fromEntries(given.map((name) => [name, fields[name].valueAsNumber])),
  };
}

/** The request that asks `question` after the turns of `history`. */
export function requestFor({ model, system, sampling }, history, question) {
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...history.flatMap((turn) => [userMessage(turn.question), { role: "assistant", content: turn.answer }]),
    userMessage(question),
  ];
  return { ...(model && { model }), messages, ...sampling };
}

export const sentImages = (question) => question.images.filter((image) => image.storage !== "lost");

function userMessage(question) {
  const { text } = question;
  const images = sentImages(question).map((image) => image.part);
  const parts = [...images, ...(text ? [{ type: "text", text }] : [])];
  return { role: "user", content: images.length ? parts : text };
}
