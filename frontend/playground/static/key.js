// The API key: asks for it when the server refuses a call, and keeps it for the life of the tab.

import { byId } from "./dom.js";
import { clearOutageNotice } from "./notice.js";
import { withStorage } from "./storage.js";

const STORAGE_KEY = `vergence-key:${location.pathname}`;

const dialog = byId("key-dialog");
let key = withStorage("sessionStorage", (storage) => storage.getItem(STORAGE_KEY)) ?? "";
let refused = false;

export const usesKey = () => refused || key !== "";

export const needsKey = () => refused;

export function authorization() {
  // A header holds bytes, and the server compares them with its key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  return key ? { authorization: `Bearer ${bytes}` } : {};
}

/** `sent` is what `authorization` gave for the call that got a 401. */
export function keyWasRefused(sent, { isPoll }) {
  if (sent.authorization !== authorization().authorization) return; // the key has changed since
  if (refused && isPoll) return; // the user has been asked, and may have said "Not now"
  refused = true;
  askForKey(key ? "The server did not accept that key." : "");
}

/** A server that refused the key, or the lack of one, may be started again with other flags. */
export function keyWasAccepted() {
  if (!refused) return;
  refused = false;
  byId("change-key").hidden = !key;
  dialog.close();
  clearOutageNotice();
}

export function setUpKey() {
  byId("change-key").hidden = !key;
  byId("change-key").onclick = () => askForKey("");
  byId("key-later").onclick = () => dialog.close();
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    key = byId("key").value.trim();
    refused = false;
    withStorage("sessionStorage", (storage) => storage.setItem(STORAGE_KEY, key));
    event.target.reset();
    dialog.close();
    clearOutageNotice();
    dispatchEvent(new Event("keychange"));
  };
}

function askForKey(error) {
  byId("change-key").hidden = false;
  byId("key-error").textContent = error;
  if (!dialog.open) dialog.showModal();
}
