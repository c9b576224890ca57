// A question and its answer, as shown in the transcript.

import { element, formatNumber, fromTemplate } from "./dom.js";

const CUT_OFF = "The page was closed before this answer ended.";

export class Turn {
  node = fromTemplate("turn-template");
  answer = "";
  #reasoning = "";
  #ending; // { figures, error }, once the answer has ended
  #sentMs = performance.now();
  #firstMs;
  #lastMs;
  #usage;
  #finishReason;

  /** The inverse of `toJSON`. */
  static restore(saved) {
    const turn = new Turn(saved);
    turn.#write(saved.reasoning, saved.answer);
    turn.#showEnding(saved.ending);
    return turn;
  }

  /** `index` is its place in the conversation, and `settings` are those that it was asked with. */
  constructor({ index, question, settings }) {
    Object.assign(this, { index, question, settings });
    this.find(".question").textContent = question.text;
  }

  toJSON() {
    const { index, question, settings, answer } = this;
    const ending = this.#ending ?? { figures: this.#figures(), error: CUT_OFF };
    return { index, question, settings, reasoning: this.#reasoning, answer, ending };
  }

  /** The images move here, from the composer or from the turn that this one replaces. */
  appendTo(transcript) {
    this.find(".images").append(...this.question.images.map((image) => image.node));
    transcript.append(this.node);
  }

  setRetrying(retrying) {
    this.node.ariaBusy = String(retrying);
    this.node.classList.toggle("retrying", retrying);
  }

  find(selector) {
    return this.node.querySelector(selector);
  }

  /** Whether any output has arrived. */
  get begun() {
    return this.#firstMs !== undefined;
  }

  add(chunk) {
    const { delta = {}, finish_reason: finishReason } = chunk.choices[0] ?? {};
    this.#usage ??= chunk.usage;
    this.#finishReason ??= finishReason;
    if (!delta.content && !delta.reasoning_content && !finishReason) return;
    this.#lastMs = performance.now();
    this.#firstMs ??= this.#lastMs;
    // Many models start with a space, which the chat template would double next turn.
    this.#write(delta.reasoning_content, this.answer ? delta.content : delta.content?.trimStart());
  }

  /** `error` says why, if the answer broke off. */
  end(error) {
    const figures = this.#figures();
    if (this.#finishReason === "length") figures.push(["", "token limit reached"]);
    if (!this.#finishReason && !error) figures.push(["", "stopped"]);
    this.#showEnding({ figures, error });
  }

  #write(reasoning, answer) {
    if (reasoning) {
      this.#reasoning += reasoning;
      this.find(".reasoning").hidden = false;
      this.find(".reasoning p").append(reasoning);
    }
    if (answer) {
      this.answer += answer;
      this.find(".answer").append(answer);
    }
  }

  #showEnding(ending) {
    this.#ending = ending;
    const item = ([value, label]) => element("li", element("b", value), ` ${label}`);
    this.find(".figures").append(...ending.figures.map(item));
    this.find(".error").textContent = ending.error;
    this.node.normalize();
    this.node.ariaBusy = "false";
  }

  #figures() {
    const waitMs = this.#firstMs - this.#sentMs;
    const wait = waitMs < 1000 ? `${formatNumber(waitMs)} ms` : `${formatNumber(waitMs / 1000, 2)} s`;
    const figures = [[wait, "to first token"]];
    if (!this.#usage) return figures; // usage comes last, so a stopped answer has none
    const { completion_tokens: written, prompt_tokens: prompt, prompt_tokens_details } = this.#usage;
    const decodeS = (this.#lastMs - this.#firstMs) / 1000;
    if (written > 1 && decodeS > 0) {
      figures.push([formatNumber((written - 1) / decodeS, 1), "tokens/s"]);
    }
    return [
      ...figures,
      [formatNumber(prompt), "in"],
      [formatNumber(prompt_tokens_details.cached_tokens), "cached"],
      [formatNumber(written), "out"],
    ];
  }
}
