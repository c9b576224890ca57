// Polls the server's model, health and metrics once a second while the page is visible.

import { get } from "./api.js";
import { plot } from "./charts.js";
import { byId, formatNumber } from "./dom.js";
import { needsKey } from "./key.js";
import { parseMetrics } from "./metrics.js";
import { setModel } from "./settings.js";

const POLL_INTERVAL_MS = 1000;

let card; // from /v1/models; cleared on an error, since the server may return with another model

/** `onReady` is called each time that the server becomes ready. */
export async function monitor(onReady) {
  for (;;) {
    const wasReady = isReady();
    if (!document.hidden && !needsKey()) await poll();
    if (needsKey()) showStatus("waiting", "Needs a key");
    if (isReady() && !wasReady) onReady();
    await pause();
  }
}

async function poll() {
  let healthy, metrics;
  try {
    if (!card?.max_model_len) [card] = (await (await get("v1/models")).json()).data;
    setModel(card.id);
    byId("model").textContent = byId("model").title = card.id;
    healthy = await (await get("health")).json();
    showStatus("ready", "Ready");
    metrics = parseMetrics(await (await get("metrics")).text());
    const context = card.max_model_len ? `Context: ${formatNumber(card.max_model_len)} tokens · ` : "";
    byId("engine-note").textContent = `${context}Restarts: ${metrics.engine_restarts_total}`;
  } catch (error) {
    card = undefined;
    byId("engine-note").textContent = error.message;
    if (error.status === 503) showStatus("waiting", error.message);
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

function pause() {
  return new Promise((resolve) => {
    setTimeout(resolve, POLL_INTERVAL_MS);
    addEventListener("keychange", resolve, { signal: AbortSignal.timeout(POLL_INTERVAL_MS) });
  });
}
