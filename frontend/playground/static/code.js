// The dialog that shows a request as code.

import { urlOf } from "./api.js";
import { copy } from "./clipboard.js";
import { byId, element } from "./dom.js";
import { usesKey } from "./key.js";
import { curl, python } from "./snippets.js";

const LANGUAGES = {
  curl: { write: curl, file: "request.sh" },
  python: { write: python, file: "request.py" },
};
const URL_PREVIEW_LENGTH = 36; // characters

export function showCode(request) {
  const language = () => LANGUAGES[byId("languages").querySelector(":checked").value];
  const codeOf = (body) => language().write(body, urlOf("v1"), usesKey());
  const shortened = JSON.stringify(request, (name, value) =>
    name === "url" ? `${value.slice(0, URL_PREVIEW_LENGTH)}…` : value,
  );
  const preview = () => (byId("code").textContent = codeOf(JSON.parse(shortened)));

  preview();
  const hasImages = request.messages.some(({ content }) => Array.isArray(content));
  byId("code-note").textContent = hasImages ? "Copy and Download give the images in full." : "";
  byId("languages").onchange = preview;
  byId("copy-code").onclick = ({ target }) => copy(codeOf(request), target);
  byId("download-code").onclick = () => download(codeOf(request), language().file);
  byId("code-dialog").showModal();
}

function download(text, name) {
  const href = URL.createObjectURL(new Blob([text]));
  Object.assign(element("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}
