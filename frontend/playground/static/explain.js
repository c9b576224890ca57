// Puts the server's errors, which are written for callers of the API, in the page's own terms.

import { formatNumber } from "./dom.js";
import { labelOf, sentImages } from "./settings.js";

// OpenAI's wording, which the server keeps because clients parse it.
const OVERFLOW = /maximum context length is (\d+) tokens.*? has (at least )?(\d+) input tokens/;
const IMAGE_PARAM = /^messages\[(\d+)\]\.content\[(\d+)\]/;

const either = new Intl.ListFormat("en", { type: "disjunction" });

/** The message, without the path in the request that it may begin with. */
export const reasonOf = (error) => error.message.replace(/^messages\[\S*: /, "");

/** Why `turn`, asked after the turns of `history`, failed, and what to do about it. */
export function explain(error, turn, history) {
  const { code, param, status, message } = error;
  const hasImages = turn.question.images.length > 0;
  const fewerImages = [hasImages && "remove an image", history.length && "start a new chat"];

  if (code === "invalid_api_key") return "The API key is missing or wrong. Enter one under API key.";
  if (code === "model_not_found") return "The server has changed its model. Try again.";
  if (code === "context_length_exceeded") {
    const steps = advise(
      turn.question.images.some((image) => image.detail !== "low") && "set Image detail to Low",
      turn.question.text && "shorten the message",
      turn.settings.system && "shorten the system prompt",
      ...fewerImages,
    );
    return `${describeOverflow(message)} ${steps}`;
  }
  if (code === "image_placeholder_mismatch" && param !== "messages") {
    return "The message's placeholders, such as <image>, do not match its images. Type one for each image, or none.";
  }
  if (code === "too_many_images") return `${message.split(". ")[0]}. ${advise(...fewerImages)}`;
  if (status === 413) {
    const steps = advise(hasImages ? "use smaller images" : "shorten the message", ...fewerImages);
    return `The chat is too large to send. ${steps}`;
  }
  const image = imageAt(param, turn, history);
  if (image) {
    const step = turn.question.images.includes(image) ? "Remove it" : "Start a new chat";
    return `${image.name}: ${reasonOf(error)} ${step} to go on.`;
  }
  const label = labelOf(param);
  return label ? message.replace(param, label) : reasonOf(error);
}

const advise = (...steps) => `To go on, ${either.format(steps.filter(Boolean))}.`;

function describeOverflow(message) {
  const [, limit, bound = "", tokens] = OVERFLOW.exec(message) ?? [];
  if (!limit) return "The chat is too long for the model.";
  return `The chat has ${bound}${formatNumber(+tokens)} tokens, and the model's context holds ${formatNumber(+limit)}.`;
}

/** Each turn is two messages, after the system prompt if there is one. Images lead a message. */
function imageAt(param, turn, history) {
  const [, message, part] = IMAGE_PARAM.exec(param) ?? [];
  const asked = [...history, turn][Math.floor(message / 2)];
  return asked && sentImages(asked.question)[part];
}
