// On a narrow screen, the panel of charts and settings takes the place of the chat.

import { byId } from "./dom.js";

export function showPanel(shown) {
  document.body.classList.toggle("panel-shown", shown);
  byId("show-panel").ariaExpanded = String(shown);
}

export function setUpPanel() {
  byId("show-panel").onclick = ({ target }) => showPanel(target.ariaExpanded === "false");
}
