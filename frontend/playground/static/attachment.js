// One image or PDF: its bytes, its preview and what it costs in tokens.

import { tokenize } from "./api.js";
import { formatNumber, fromTemplate } from "./dom.js";
import { reasonOf } from "./explain.js";
import { loadImage, storeImage } from "./image-store.js";
import { currentModel } from "./settings.js";

const MAX_MIB = 64; // the server's limit, checked here so that a huge file cannot crash the tab

let loading = Promise.resolve();

/** Resolves once every restored image has its bytes, or is known to be lost. */
export const imagesLoaded = () => loading;

export class Attachment {
  node = fromTemplate("image-template");
  storage; // "storing", "stored" or "failed"; "lost" if it did not come back after a reload
  #url;
  #counted; // the model and detail of the latest /tokenize call; cleared if it is worth retrying

  static async read(file) {
    if (file.size > MAX_MIB * 2 ** 20) {
      throw new Error(`${file.name} is larger than ${MAX_MIB} MiB. Scale it down or compress it.`);
    }
    const url = await new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose an image or a PDF.`));
      reader.readAsDataURL(file);
    });
    const id = crypto.getRandomValues(new Uint32Array(4)).join("-"); // randomUUID needs https
    const image = new Attachment({ id, name: file.name });
    image.#setUrl(url);
    image.storage = "storing";
    storeImage(id, url).then(
      () => (image.storage = "stored"),
      () => (image.storage = "failed"),
    );
    return image;
  }

  /** The inverse of `toJSON`. The bytes follow: see `imagesLoaded`. */
  static restore(saved) {
    const image = new Attachment(saved);
    loading = Promise.all([loading, image.#load()]);
    return image;
  }

  constructor({ id, name, detail }) {
    Object.assign(this, { id, name, detail });
    Object.assign(this.node.querySelector(".name"), { textContent: name, title: name });
    this.node.querySelector(".remove").ariaLabel = `Remove ${name}`;
  }

  toJSON() {
    return { id: this.id, name: this.name, detail: this.detail };
  }

  /** The image as a content part of a chat message. */
  get part() {
    const detail = this.detail === "auto" ? {} : { detail: this.detail };
    return { type: "image_url", image_url: { url: this.#url, ...detail } };
  }

  /** Sets the detail, and fetches the image's token count unless it is already known. */
  async count(detail = this.detail) {
    this.detail = detail;
    const model = currentModel();
    if (!this.#url || (this.#counted?.model === model && this.#counted?.detail === detail)) return;
    if (!model) return this.#show("Not counted yet");
    const counted = (this.#counted = { model, detail });
    this.#show("Counting…");
    const counting = tokenize([{ role: "user", content: [this.part] }]);
    const { images: costs = [], error } = await counting.catch((error) => ({ error }));
    if (counted !== this.#counted) return;
    if (costs.length) {
      const tokens = costs.reduce((sum, cost) => sum + cost.tokens, 0);
      const [{ width, height }] = costs;
      const extent = costs.length > 1 ? `in ${costs.length} pages` : `at ${width}×${height}`;
      this.#show(`${formatNumber(tokens)} tokens ${extent}`);
    } else if ([400, 413].includes(error.status)) {
      this.#show(reasonOf(error), true);
    } else {
      this.#counted = undefined;
      this.#show("Not counted yet");
    }
  }

  async #load() {
    const url = await loadImage(this.id).catch(() => undefined);
    this.storage = url ? "stored" : "lost";
    if (url) {
      this.#setUrl(url);
      if (this.node.isConnected) this.count();
    } else {
      this.node.querySelector(".preview").remove();
      this.#show("The browser did not keep this image, so it is left out. Attach it again.", true);
    }
  }

  #setUrl(url) {
    this.#url = url;
    const preview = this.node.querySelector("img");
    preview.onerror = () => preview.parentElement.remove(); // browsers lack formats such as HEIC and PDF
    preview.src = url;
  }

  #show(text, refused = false) {
    this.node.querySelector(".cost").textContent = text;
    this.node.classList.toggle("refused", refused);
    if (refused) this.node.dispatchEvent(new Event("refused", { bubbles: true }));
  }
}
