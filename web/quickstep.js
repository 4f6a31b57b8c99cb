// Quickstep's place in ComfyUI's page: the sidebar panel, and the command.
import { app } from "../../scripts/app.js";
import { h, toast } from "./common.js";
import { Panel } from "./panel.js";
import { speedUp } from "./workflow.js";

const NODES = ["ApplyStableFastUnet", "ApplyStableFastControlNet", "ApplyStableFastVAE", "LoadAOTIBlocks"];
const COMMAND = {
  id: "Quickstep.SpeedUp",
  label: "Speed up this workflow",
  icon: "pi pi-bolt",
  function: () => speedUp().catch((error) => toast("error", error.message)),
};

app.registerExtension({
  name: "quickstep",
  commands: [COMMAND],
  menuCommands: [{ path: ["Edit"], commands: [COMMAND.id] }],
  getCanvasMenuItems: () => [{ content: COMMAND.label, callback: COMMAND.function }],
  // ComfyUI would save a node's status text as one more of its values, where a later input would meet it.
  nodeCreated(node) {
    if (!NODES.includes(node.comfyClass)) return;
    const { onSerialize, widgets: { length } } = node;
    node.onSerialize = function (saved) {
      onSerialize?.call(this, saved);
      saved.widgets_values?.splice(length);
    };
  },
  setup() {
    document.head.append(h("link", { rel: "stylesheet", href: new URL("quickstep.css", import.meta.url) }));
    app.extensionManager.registerSidebarTab({
      id: "quickstep",
      icon: "pi pi-bolt",
      title: "Quickstep",
      tooltip: "Quickstep: speed, cache and trust",
      type: "custom",
      render: (container) => new Panel(container),
    });
  },
});
