// Quickstep's place in ComfyUI's page: the nodes' status, the sidebar panel, and the command.
import { app } from "../../scripts/app.js";
import { NODES, h, toast } from "./common.js";
import { followJobs } from "./jobs.js";
import { showLabels } from "./labels.js";
import { Panel } from "./panel.js";
import { showNewNodes, speedUp } from "./workflow.js";

const ALIASES = ["Quickstep", "compile", "speed up"];
const SEARCHES_ALIASES = String(window.__COMFYUI_FRONTEND_VERSION__).localeCompare("1.39", "en", { numeric: true }) >= 0;
const COMMAND = {
  id: "Quickstep.SpeedUp",
  label: "Speed up this workflow",
  icon: "pi pi-bolt",
  function: () => speedUp().catch((error) => toast("error", error.message)),
};

let panel;

app.registerExtension({
  name: "quickstep",
  commands: [COMMAND],
  menuCommands: [{ path: ["Edit"], commands: [COMMAND.id] }],
  getCanvasMenuItems: () => [{ content: COMMAND.label, callback: COMMAND.function }],
  // ComfyUI 0.3.75 passes no aliases on, and its page searches only the names.
  beforeRegisterVueAppNodeDefs(definitions) {
    for (const [index, each] of definitions.entries()) {
      if (!(each.name in NODES)) continue;
      const name = SEARCHES_ALIASES ? each.display_name : `Quickstep (compile): ${each.display_name}`;
      definitions[index] = { ...each, display_name: name, search_aliases: ALIASES };
    }
  },
  afterConfigureGraph: () => panel?.showWorkflow(),
  setup() {
    document.head.append(h("link", { rel: "stylesheet", href: new URL("quickstep.css", import.meta.url) }));
    showLabels();
    followJobs();
    app.canvas.canvas.addEventListener("litegraph:set-graph", showNewNodes);
    panel = new Panel();
    const { sidebarTab } = app.extensionManager;
    app.extensionManager.registerSidebarTab({
      id: "quickstep",
      icon: "pi pi-bolt",
      title: "Quickstep",
      tooltip: "Quickstep: the same picture, sooner",
      type: "custom",
      render: (container) => panel.mount(container),
    });
    // ComfyUI hands our container on to the next extension's tab, without emptying it or telling us.
    sidebarTab.$subscribe(() => sidebarTab.activeSidebarTabId !== "quickstep" && panel.root.remove(), { detached: true, flush: "sync" });
  },
});
