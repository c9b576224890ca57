// A question and its answer, as shown in the transcript.

import { element, formatNumber, fromTemplate } from "./dom.js";

export class Turn {
  node = fromTemplate("turn-template");
  answer = "";
  #sentMs = performance.now();
  #firstMs;
  #lastMs;
  #chunks = 0;
  #usage;
  #finishReason;

  constructor(question, request) {
    this.question = question;
    this.request = request;
    this.find(".images").append(...question.images.map((image) => image.node));
    this.find(".question").textContent = question.text;
  }

  find(selector) {
    return this.node.querySelector(selector);
  }

  /** Whether any output has arrived. */
  get begun() {
    return this.#chunks > 0;
  }

  get messages() {
    return [this.request.messages.at(-1), { role: "assistant", content: this.answer }];
  }

  add(chunk) {
    const { delta = {}, finish_reason: finishReason } = chunk.choices[0] ?? {};
    this.#usage ??= chunk.usage;
    this.#finishReason ??= finishReason;
    if (!delta.content && !delta.reasoning_content && !finishReason) return;
    this.#lastMs = performance.now();
    this.#firstMs ??= this.#lastMs;
    this.#chunks++;
    if (delta.reasoning_content) {
      this.find(".reasoning").hidden = false;
      this.find(".reasoning p").append(delta.reasoning_content);
    }
    // Many models start with a space, which the chat template would double next turn.
    const text = this.answer ? delta.content : delta.content?.trimStart();
    if (text) {
      this.answer += text;
      this.find(".answer").append(text);
    }
  }

  /** `error` is the server's message, if the answer broke off. */
  end(error = "") {
    const figures = this.#figures().map(([value, label]) =>
      element("li", element("b", value), ` ${label}`),
    );
    if (this.#finishReason === "length") figures.push(element("li", "token limit reached"));
    if (!this.#finishReason && !error) figures.push(element("li", "stopped"));
    this.find(".figures").append(...figures);
    this.find(".error").textContent = error;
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
