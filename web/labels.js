// The status under each of our nodes.
// It is a layer of our own over the canvas. So it is the same with both renderers, and never becomes part of a workflow.
import { app } from "../../scripts/app.js";
import { NODES, h } from "./common.js";
import { jobOfOpenWorkflow, recent } from "./jobs.js";
import { nodesOnPath } from "./workflow.js";

// Labels follow their nodes for this long after the canvas was last drawn, or the jobs have changed.
const FOLLOW_MS = 1000;
const REREAD_MS = 250, MIN_WIDTH = 240, GAP = 6;
const LEFT_OUT = ["Quickstep did not run: this node was not part of the last job"];

// Return the lines for each node in view. A subgraph's node shows the first line of each of ours within it.
function linesInView(job) {
  const { graph } = app.canvas, found = new Map();
  for (const [id, { type, lines }] of Object.entries(job.nodes)) {
    const path = nodesOnPath(id), node = path.at(-1), shown = path.find((each) => each?.graph === graph);
    if (node?.type !== type || !shown) continue;
    const more = shown === node ? lines : [`Quickstep, ${NODES[type]}: ${lines[0]}`];
    found.set(shown, [...new Set([...(found.get(shown) ?? []), ...more])]);
  }
  for (const node of graph.nodes) if (node.type in NODES && !found.has(node)) found.set(node, LEFT_OUT);
  return found;
}

class Label {
  constructor(node, lines, key) {
    const hide = h("button", { type: "button", ariaLabel: "Hide this status", onclick: () => { this.element.hidden = true; } }, "×");
    this.element = h("div", { className: "quickstep-status" }, hide, lines.map((line) => h("p", {}, line)));
    this.element.dataset.node = node.id;
    Object.assign(this, { node, key });
  }

  place(frame) {
    const { scale, offset } = app.canvas.ds, { pos, size, flags, id } = this.node;
    // The newer renderer makes elements, whose size the node does not always know.
    const box = LiteGraph.vueNodesMode && document.querySelector(`.lg-node[data-node-id="${CSS.escape(id)}"]`)?.getBoundingClientRect();
    const x = box ? box.left - frame.left : (pos[0] + offset[0]) * scale;
    const y = box ? box.bottom - frame.top : (pos[1] + (flags.collapsed ? 0 : size[1]) + offset[1]) * scale;
    const style = `width: ${Math.max(MIN_WIDTH, size[0])}px; transform: translate(${x}px, ${y + GAP * scale}px) scale(${scale})`;
    if (style !== this.style) this.element.style.cssText = this.style = style;
  }
}

export function showLabels() {
  const layer = h("div", { className: "quickstep-layer" });
  let labels = [], graph, lastRead = 0, followUntil = 0, isDrawing = false;

  function read() {
    const job = app.canvas.graph && jobOfOpenWorkflow();
    const before = labels;
    labels = [...(job ? linesInView(job) : [])].map(([node, lines]) => {
      const key = JSON.stringify([job.prompt_id, lines]);
      return before.find((label) => label.node === node && label.key === key) ?? new Label(node, lines, key);
    });
    for (const label of before) if (!labels.includes(label)) label.element.remove();
    for (const label of labels) if (!before.includes(label)) layer.append(label.element);
  }

  function draw(time) {
    if (graph !== app.canvas.graph || time - lastRead > REREAD_MS || labels.some(({ node }) => node.graph !== graph)) {
      [graph, lastRead] = [app.canvas.graph, time];
      read();
    }
    const frame = labels.length && layer.getBoundingClientRect();
    for (const label of labels) label.place(frame);
    isDrawing = time < followUntil;
    if (isDrawing) requestAnimationFrame(draw);
  }

  function follow() {
    if (!recent.jobs.length && !labels.length) return;
    followUntil = performance.now() + FOLLOW_MS;
    if (!isDrawing) requestAnimationFrame(draw);
    isDrawing = true;
  }

  app.canvas.canvas.after(layer);
  recent.addEventListener("change", () => {
    lastRead = 0;
    follow();
  });
  const { onDrawForeground } = app.canvas;
  app.canvas.onDrawForeground = function (...parameters) {
    follow();
    return onDrawForeground?.apply(this, parameters);
  };
}
