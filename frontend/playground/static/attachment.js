// One image: its bytes, its preview and what it costs in tokens.

import { tokenize } from "./api.js";
import { formatNumber, fromTemplate } from "./dom.js";

const MAX_MIB = 64; // the server's limit, checked here so that a huge file cannot crash the tab

export class Attachment {
  node = fromTemplate("image-template");
  #url;
  #detail;
  #counting; // the latest /tokenize call; cleared if it failed and is worth retrying

  static async read(file) {
    if (file.size > MAX_MIB * 2 ** 20) {
      throw new Error(`${file.name} is larger than ${MAX_MIB} MiB. Scale it down or compress it.`);
    }
    const url = await new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose an image file.`));
      reader.readAsDataURL(file);
    });
    return new Attachment(file.name, url);
  }

  constructor(name, url) {
    this.#url = url;
    const preview = this.node.querySelector("img");
    preview.onerror = () => preview.parentElement.remove(); // browsers lack formats such as HEIC
    preview.src = url;
    Object.assign(this.node.querySelector(".name"), { textContent: name, title: name });
    this.node.querySelector(".remove").ariaLabel = `Remove ${name}`;
  }

  /** The image as a content part of a chat message. */
  get part() {
    const detail = this.#detail === "auto" ? {} : { detail: this.#detail };
    return { type: "image_url", image_url: { url: this.#url, ...detail } };
  }

  /** Sets the detail, and fetches the image's token count unless it is already known. */
  async count(detail = this.#detail) {
    if (detail === this.#detail && this.#counting) return;
    this.#detail = detail;
    this.#show("Counting…");
    const counting = (this.#counting = tokenize([{ role: "user", content: [this.part] }]));
    const { images: [cost] = [], error } = await counting.catch((error) => ({ error }));
    if (counting !== this.#counting) return;
    if (cost) {
      this.#show(`${formatNumber(cost.tokens)} tokens at ${cost.width}×${cost.height}`);
    } else if ([400, 413].includes(error.status)) {
      this.#show(error.message.replace("messages[0].content[0]: ", ""), true);
    } else {
      this.#counting = undefined;
      this.#show("Not counted yet");
    }
  }

  #show(text, refused = false) {
    this.node.querySelector(".cost").textContent = text;
    this.node.classList.toggle("refused", refused);
  }
}
