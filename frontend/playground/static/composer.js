// The draft: the text being typed, and the images dropped, pasted or picked for it.

import { Attachment } from "./attachment.js";
import { byId } from "./dom.js";
import { notify } from "./notice.js";
import { showPanel } from "./panel.js";
import { imageDetail } from "./settings.js";
import { recordRemoval } from "./undo.js";

const IME_KEY_CODE = 229; // Safari's only sign that an Enter confirmed composed text

const box = byId("question");
let images = [];
let reading = Promise.resolve();

export const draft = () => ({ text: box.value, images });

export const isEmpty = ({ text, images }) => !text.trim() && !images.length;

/** Resolves once every file attached so far has been read. */
export const filesRead = () => reading;

export function focusDraft() {
  showPanel(false);
  box.focus();
}

export const countDraftImages = () => images.forEach((image) => image.count(imageDetail()));

export function takeDraft() {
  const taken = draft();
  show("", []);
  return taken;
}

/** `first` ahead of `second`, though its images may go further back, at `imageIndex`. */
export function joinDrafts(first, second, imageIndex = 0) {
  return {
    text: [first.text, second.text].filter(Boolean).join("\n"),
    images: second.images.toSpliced(imageIndex, 0, ...first.images),
  };
}

/** Puts a question back, ahead of whatever has been written since. */
export function restoreDraft(question, imageIndex) {
  const joined = joinDrafts(question, draft(), imageIndex);
  show(joined.text, joined.images);
}

/** Takes a restored question out again. Its text stays if it has been changed. */
export function withdraw(question) {
  const isUnchanged = question.text && `${box.value}\n`.startsWith(`${question.text}\n`);
  const text = isUnchanged ? box.value.slice(question.text.length + 1) : box.value;
  show(text, images.filter((image) => !question.images.includes(image)));
}

export function setUpComposer() {
  box.oninput = fitBox;
  new ResizeObserver(fitBox).observe(box.closest("main")); // turned, or shown again after the panel
  box.onkeydown = (event) => {
    const isComposing = event.isComposing || event.keyCode === IME_KEY_CODE;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    event.preventDefault();
    if (!event.repeat) byId("composer").requestSubmit(); // a held Enter may have pressed Edit or Stop
  };
  byId("pick").onclick = () => byId("picker").click();
  byId("picker").onchange = ({ target }) => {
    attach(target.files);
    target.value = ""; // so that the same file can be picked again
  };
  byId("tray").onclick = ({ target }) => {
    const node = target.closest(".remove")?.parentElement;
    if (node) remove(images.find((image) => image.node === node));
  };
  byId("tray").addEventListener("refused", scrollTray);
  new ResizeObserver(scrollTray).observe(byId("tray"));
  addEventListener("paste", paste);
  acceptDrops();
}

function remove(image) {
  const removed = { text: "", images: [image] };
  recordRemoval({ label: `${image.name} removed`, draft: removed, imageIndex: images.indexOf(image) });
  withdraw(removed);
  notify("");
  focusDraft();
}

/** Office programs copy text along with a picture of it. Another field takes only the text. */
function paste({ target, clipboardData }) {
  const isOtherField = target !== box && target.matches("input, textarea");
  if (!(isOtherField && clipboardData.getData("text/plain"))) attach(clipboardData.files);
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
      .then((image) => {
        show(box.value, [...images, image]);
        scrollTray();
      })
      .catch((error) => {
        errors.push(error.message);
        notify(errors.join(" "));
      });
  }
}

/** Shows a refused image, since its reason must be read, or else the newest. */
function scrollTray() {
  const tray = byId("tray");
  (tray.querySelector(".refused") ?? tray.lastChild)?.scrollIntoView({ block: "nearest" });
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
