// The error above the composer.

import { byId } from "./dom.js";

let clearsWhenReady = false;

/** An empty message hides it. With `untilReady`, it goes once the server is back. */
export function notify(message, { untilReady = false } = {}) {
  byId("notice").textContent = message;
  clearsWhenReady = untilReady;
}

export function clearOutageNotice() {
  if (clearsWhenReady) notify("");
}
