// The page's entry point.

import { setUpCharts } from "./charts.js";
import { countSentImages, setUpChat } from "./chat.js";
import { ignoreSecondClicks } from "./clicks.js";
import { countDraftImages, focusDraft, setUpComposer } from "./composer.js";
import { byId } from "./dom.js";
import { setUpKey } from "./key.js";
import { monitor } from "./monitor.js";
import { clearOutageNotice, notify } from "./notice.js";
import { setUpPanel } from "./panel.js";
import { setUpSaving } from "./saving.js";
import { setUpScrolling } from "./scroll.js";
import { setRemovals } from "./undo.js";

ignoreSecondClicks();
setUpKey();
setUpComposer();
setUpChat();
setUpScrolling();
setUpPanel();
setUpCharts();
setUpSaving();

byId("settings").onchange = countDraftImages;
byId("settings").oninput = () => notify("");
byId("forget").onclick = () => {
  setRemovals([]);
  focusDraft();
};

// Images attached while the server was loading or offline get their token counts once it is ready.
monitor(() => {
  clearOutageNotice();
  countDraftImages();
  countSentImages();
});
