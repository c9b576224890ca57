// The page's entry point.

import { setUpCharts } from "./charts.js";
import { countSentImages, setUpChat } from "./chat.js";
import { countDraftImages, setUpComposer } from "./composer.js";
import { byId } from "./dom.js";
import { setUpKey } from "./key.js";
import { monitor } from "./monitor.js";
import { setUpScrolling } from "./scroll.js";

setUpKey();
setUpComposer();
setUpChat();
setUpScrolling();
setUpCharts();

byId("settings").onchange = countDraftImages;
byId("show-panel").onclick = ({ target }) => {
  target.ariaExpanded = String(document.body.classList.toggle("panel-shown"));
};

// Images attached while the server was loading or offline get their token counts once it is ready.
monitor(() => {
  countDraftImages();
  countSentImages();
});
