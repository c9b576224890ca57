// Draws the last minute of each series.

import { byId, formatNumber, fromTemplate } from "./dom.js";
import { SERIES, countersWereReset } from "./metrics.js";

const WINDOW_S = 60;

class Chart {
  node = fromTemplate("chart-template");
  #series;
  #points = [];

  constructor(series) {
    this.#series = series;
    this.node.querySelector("figcaption").textContent = series.title;
  }

  update(readings, seconds) {
    const { measure, unit = "", top } = this.#series;
    const value = measure(readings);
    this.#points = [...this.#points, { seconds, value }].filter(inWindow(seconds));
    const peak = Math.max(0, ...this.#points.map((point) => point.value).filter(Number.isFinite));
    const format = (number) => formatNumber(number, number < 10 ? 1 : 0) + unit;
    this.node.querySelector("b").textContent = Number.isFinite(value) ? format(value) : "–";
    this.node.querySelector("small").textContent = peak && !top ? `peak ${format(peak)}` : "";
    this.#draw(seconds, top ?? (peak || 1));
  }

  #draw(now, top) {
    const runs = [[]]; // the line breaks where there was nothing to measure
    for (const { seconds, value } of this.#points) {
      const x = 100 * (1 - (now - seconds) / WINDOW_S);
      if (Number.isFinite(value)) runs.at(-1).push([x, 100 * (1 - value / top)]);
      else runs.push([]);
    }
    const drawn = runs.filter((run) => run.length);
    const line = (run) => `M${run.join("L")}`;
    const area = (run) => `${line(run)}V100H${run[0][0]}Z`;
    this.node.querySelector(".line").setAttribute("d", drawn.map(line).join(""));
    this.node.querySelector(".area").setAttribute("d", drawn.map(area).join(""));
  }
}

const inWindow = (now) => (point) => now - point.seconds <= WINDOW_S;

const charts = SERIES.map((series) => new Chart(series));
let readings = [];

export function setUpCharts() {
  byId("charts").append(...charts.map((chart) => chart.node));
}

/** Without metrics, as when the server is offline, each chart gets a gap. */
export function plot(metrics) {
  const seconds = performance.now() / 1000;
  if (!metrics || countersWereReset(readings.at(-1) ?? {}, metrics)) readings = [];
  if (metrics) readings = [...readings, { ...metrics, seconds }].filter(inWindow(seconds));
  for (const chart of charts) chart.update(metrics ? readings : [{}], seconds);
}
