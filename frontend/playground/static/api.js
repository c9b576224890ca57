// Calls to the server. URLs are relative to the page, so that it works behind a path prefix.

import { authorization, keyWasRefused } from "./key.js";

const GET_TIMEOUT_MS = 10_000;
const UPLOAD_TIMEOUT_MS = 300_000;
const READ_TIMEOUT_MS = 30_000; // a paused stream gets a keep-alive comment every two seconds

class ApiError extends Error {
  /** `status` is absent if there was no response, or if the stream had begun. */
  constructor({ message, code, param }, status) {
    super(message);
    Object.assign(this, { code, param, status });
  }

  /** Whether the fault lies in reaching a ready server, rather than in the request. */
  get isOutage() {
    if (this.code) return ["engine_unavailable", "invalid_api_key"].includes(this.code);
    return [undefined, 401, 502, 503, 504].includes(this.status); // the network's, or a proxy's
  }
}

export const urlOf = (path) => new URL(path, document.baseURI).href;

export const get = (path) => call(path, undefined, AbortSignal.timeout(GET_TIMEOUT_MS));

export async function tokenize(messages) {
  return (await call("tokenize", { messages }, AbortSignal.timeout(UPLOAD_TIMEOUT_MS))).json();
}

/** Yields an answer's chunks. Aborting `stop` closes the connection, which cancels the request. */
export async function* streamChat(request, stop) {
  const connection = new AbortController();
  let timer;
  const resetTimeout = (ms) => {
    clearTimeout(timer);
    timer = setTimeout(() => connection.abort(), ms);
  };
  try {
    resetTimeout(UPLOAD_TIMEOUT_MS);
    const body = { ...request, stream: true, stream_options: { include_usage: true } };
    const signal = AbortSignal.any([stop, connection.signal]);
    const response = await call("v1/chat/completions", body, signal);
    for await (const line of linesOf(response, () => resetTimeout(READ_TIMEOUT_MS))) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
    throw new ApiError({ message: "The connection to the server was lost." });
  } finally {
    clearTimeout(timer);
    connection.abort();
  }
}

async function call(path, body, signal) {
  const headers = authorization();
  const post = body && {
    method: "POST",
    headers: { ...headers, "content-type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(urlOf(path), { headers, signal, ...post }).catch(() => {
    throw new ApiError({ message: "The server cannot be reached. Check that it is still running." });
  });
  if (response.ok) return response;
  if (response.status === 401) keyWasRefused(headers, { isPoll: !post });
  const errorBody = await response.json().catch(() => null); // a proxy's may not be JSON
  const fallback = `The server answered ${response.status} ${response.statusText}`;
  throw new ApiError(errorBody?.error?.message ? errorBody.error : { message: fallback }, response.status);
}

async function* linesOf(response, beforeWaiting) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    beforeWaiting();
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
