// What the charts show, worked out from successive readings of /metrics.

// One line of /metrics. Labels are ignored, since a server has one model.
const SAMPLE = /^vergence:(\w+)(?:\{.*\})? (\S+)$/gm;

export function parseMetrics(text) {
  return Object.fromEntries([...text.matchAll(SAMPLE)].map(([, name, value]) => [name, +value]));
}

// Each measure takes the readings of the last minute, oldest first. NaN means no data.
const gauge = (name, scale = 1) => (readings) => scale * readings.at(-1)[name];

const ratio = (numerator, denominator, scale = 1) => (readings) => {
  const growth = (name) => readings.at(-1)[name] - readings[0][name];
  return (scale * growth(numerator)) / growth(denominator);
};

const perSecond = (name) => (readings) => ratio(name, "seconds")(readings.slice(-2));

const hitRate = (cache) => ratio(`${cache}_cache_hits_total`, `${cache}_cache_queries_total`, 100);

export const SERIES = [
  { title: "Output tokens/s", measure: perSecond("generation_tokens_total") },
  { title: "Prompt tokens/s", measure: perSecond("prompt_tokens_total") },
  { title: "Running requests", measure: gauge("num_requests_running") },
  { title: "Waiting requests", measure: gauge("num_requests_waiting") },
  { title: "Prefix cache hits", measure: hitRate("prefix"), unit: "%", top: 100 },
  { title: "Encoder cache hits", measure: hitRate("encoder"), unit: "%", top: 100 },
  { title: "KV cache in use", measure: gauge("kv_cache_usage_perc", 100), unit: "%" },
  { title: "Vision batch size", measure: ratio("vision_batch_size_sum", "vision_batch_size_count") },
];

/** Counters only fall when the whole server has restarted. */
export function countersWereReset(before, now) {
  return Object.keys(now).some((name) => name.endsWith("_total") && now[name] < before[name]);
}
