// The settings panel, and building a request from it and a conversation.

import { byId, notify } from "./dom.js";

const NUMBERS = ["temperature", "max_tokens", "seed"];

const fields = byId("settings").elements;
let model;

export const imageDetail = () => fields.detail.value;

export function setModel(name) {
  model = name;
}

/** Shows the first invalid field's error. Unchecked, a mistyped number would read as empty. */
export function settingsAreValid() {
  const wrong = [...fields].find((field) => !field.validity.valid);
  if (wrong) notify(`${wrong.labels[0].textContent.trim()}: ${wrong.validationMessage}`);
  return !wrong;
}

export function userMessage({ text, images }) {
  const parts = [...images.map((image) => image.part), ...(text ? [{ type: "text", text }] : [])];
  return { role: "user", content: images.length ? parts : text };
}

/** Empty fields are left out, so that the server's defaults apply. */
export function requestFor(messages) {
  const content = fields.system.value;
  const system = content.trim() ? [{ role: "system", content }] : [];
  const given = NUMBERS.filter((name) => fields[name].value !== "");
  return {
    ...(model && { model }),
    messages: [...system, ...messages],
    ...Object.fromEntries(given.map((name) => [name, fields[name].valueAsNumber])),
  };
}
