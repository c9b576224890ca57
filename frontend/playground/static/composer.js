// The draft: the text being typed, and the images dropped, pasted or picked for it.

import { Attachment } from "./attachment.js";
import { byId, notify } from "./dom.js";
import { imageDetail } from "./settings.js";

const box = byId("question");
let images = [];
let reading = Promise.resolve();

export const draft = () => ({ text: box.value, images });

export const isEmpty = ({ text, images }) => !text.trim() && !images.length;

/** Resolves once every file attached so far has been read. */
export const filesRead = () => reading;

export const focusDraft = () => box.focus();

export const countDraftImages = () => images.forEach((image) => image.count(imageDetail()));

export function takeDraft() {
  const taken = draft();
  show("", []);
  return taken;
}

/** Puts a question back, ahead of whatever has been written since. */
export function restoreDraft(question) {
  show([question.text, box.value].filter(Boolean).join("\n"), [...question.images, ...images]);
}

export function setUpComposer() {
  box.oninput = fitBox;
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  };
  byId("pick").onclick = () => byId("picker").click();
  byId("picker").onchange = ({ target }) => {
    attach(target.files);
    target.value = ""; // so that the same file can be picked again
  };
  byId("tray").onclick = ({ target }) => {
    const removed = target.closest(".remove")?.parentElement;
    if (!removed) return;
    show(box.value, images.filter((image) => image.node !== removed));
    notify("");
    focusDraft();
  };
  addEventListener("paste", (event) => attach(event.clipboardData.files));
  acceptDrops();
}

function acceptDrops() {
  let depth = 0; // dragenter and dragleave fire for every element that the pointer crosses
  const onFiles = (type, act) =>
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      act(event);
      byId("drop-cue").hidden = depth <= 0;
    });
  onFiles("dragenter", () => depth++);
  onFiles("dragleave", () => depth--);
  onFiles("dragover", (event) => (event.dataTransfer.dropEffect = "copy"));
  onFiles("drop", (event) => {
    depth = 0;
    attach(event.dataTransfer.files);
  });
}

function attach(files) {
  if (!files.length) return;
  notify("");
  focusDraft();
  const errors = [];
  for (const file of files) {
    reading = reading // one after another, to keep their order
      .then(() => Attachment.read(file))
      .then((image) => show(box.value, [...images, image]))
      .catch((error) => {
        errors.push(error.message);
        notify(errors.join(" "));
      });
  }
}

function show(text, shown) {
  if (box.value !== text) box.value = text;
  images = shown;
  byId("tray").replaceChildren(...images.map((image) => image.node));
  countDraftImages();
  fitBox();
}

function fitBox() {
  box.style.height = "auto";
  if (box.value) box.style.height = `${box.scrollHeight}px`;
}
