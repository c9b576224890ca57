// Polls the server's model, health and metrics once a second while the page is visible.

import { get } from "./api.js";
import { plot } from "./charts.js";
import { byId, formatNumber } from "./dom.js";
import { keyWasAccepted, needsKey } from "./key.js";
import { parseMetrics } from "./metrics.js";
import { currentModel, setModel } from "./settings.js";

const POLL_INTERVAL_MS = 1000;
const KEY_POLL_INTERVAL_MS = 5000; // longer, since the server logs each refusal

let card; // from /v1/models; cleared after any gap, since the server may return with another model

/** `onReady` is called each time that the server becomes ready. */
export async function monitor(onReady) {
  for (;;) {
    const wasReady = isReady();
    const model = currentModel();
    if (document.hidden || needsKey()) card = undefined;
    if (!document.hidden) await poll();
    if (isReady() && (!wasReady || currentModel() !== model)) onReady();
    await pause(needsKey() ? KEY_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
  }
}

async function poll() {
  let healthy, metrics;
  try {
    if (!card?.max_model_len) {
      [card] = (await (await get("v1/models")).json()).data;
      keyWasAccepted();
    }
    setModel(card.id);
    byId("model").textContent = byId("model").title = card.id;
    healthy = await (await get("health")).json();
    showStatus("ready", "Ready");
    metrics = parseMetrics(await (await get("metrics")).text());
    const context = card.max_model_len ? `Context: ${formatNumber(card.max_model_len)} tokens · ` : "";
    byId("engine-note").textContent = `${context}Restarts: ${metrics.engine_restarts_total}`;
  } catch (error) {
    card = undefined;
    byId("engine-note").textContent = error.status === 401 ? "" : error.message;
    if (error.status === 401) showStatus("waiting", "Needs a key");
    else if (error.status === 503) showStatus("waiting", error.message);
    else if (!healthy) showStatus("down", "Offline"); // a proxy may block only /metrics
  }
  plot(metrics);
}

const isReady = () => byId("status").dataset.state === "ready";

function showStatus(state, text) {
  const status = byId("status");
  status.dataset.state = state;
  if (status.textContent !== text) status.textContent = text; // or screen readers would repeat it
}

function pause(ms) {
  return new Promise((resolve) => {
    setTimeout(resolve, ms);
    addEventListener("keychange", resolve, { signal: AbortSignal.timeout(ms) });
  });
}
