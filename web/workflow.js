// Changes to the open workflow: adding our nodes, and keeping it out of the switch.
import { app } from "../../scripts/app.js";
import { activeTab, ask, counted, rootGraph, toast } from "./common.js";

// It leaves room for a node's status.
const GAP = 70;

// An id such as "5:12" is node 12 within the subgraph that node 5 shows.
export function nodesOnPath(executionId) {
  let graph = rootGraph();
  return String(executionId).split(":").map((id) => {
    const node = graph?.getNodeById(id);
    graph = node?.subgraph;
    return node;
  });
}

function asOneStep(change) {
  app.canvas.emitBeforeChange();
  try {
    change();
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
}

export const isOptedOut = () => rootGraph().extra?.quickstep?.everywhere === false;

export function optOut(isOut) {
  asOneStep(() => {
    if (isOut) rootGraph().extra.quickstep = { everywhere: false };
    else delete rootGraph().extra.quickstep;
  });
}

// The server finds the places, as it does for the switch. It needs only the nodes' types and links.
export async function speedUp() {
  const { output } = await app.graphToPrompt();
  const links = (inputs) => Object.fromEntries(Object.entries(inputs).filter(([, value]) => Array.isArray(value)));
  const nodes = Object.entries(output).map(([id, { class_type, inputs }]) => [id, { class_type, inputs: links(inputs) }]);
  const graph = rootGraph(), workflow = activeTab();
  const { places, sources } = await ask("places", { prompt: Object.fromEntries(nodes) });
  if (workflow !== activeTab() || graph !== rootGraph()) return;

  // Copies of a subgraph share their nodes.
  const found = places.map((place) => ({ ...place, node: nodesOnPath(place.node).at(-1) })).filter((place) => place.node);
  const distinct = found.filter((a, index) => index === found.findIndex((b) => a.node === b.node && a.slot === b.slot));
  if (!distinct.length) {
    return toast("info", sources ? "Each model here has a Quickstep node, or another compile node, already." : "This workflow loads no model that Quickstep can speed up.");
  }
  asOneStep(() => distinct.forEach(insert));
  const hidden = distinct.filter((place) => place.node.graph !== graph).length;
  toast("success", `Added ${counted(distinct.length, "node")}${hidden ? `, ${hidden} inside subgraphs` : ""}. Undo takes ${distinct.length > 1 ? "them" : "it"} out.`);
}

function insert({ node: source, slot, add }) {
  const { graph } = source, added = LiteGraph.createNode(add);
  const links = [...graph.links.values()].filter((link) => link.origin_id == source.id && link.origin_slot === slot);
  const targets = links.map((link) => ({ ...link.resolve(graph), slot: link.target_slot }));
  added.pos = freePlace(graph, source, added.size);
  graph.add(added);
  source.connect(slot, added, 0);
  for (const { inputNode, subgraphOutput, slot } of targets) {
    if (subgraphOutput) subgraphOutput.connect(added.outputs[0], added);
    // A link may lead nowhere. And a node that is not installed is saved with the links that it came with.
    else if (inputNode?.isSubgraphNode?.() || (inputNode && inputNode.type in LiteGraph.registered_node_types)) added.connect(0, inputNode, slot);
  }
}

// Go up from the source until no node is in the way.
function freePlace(graph, source, [width, height]) {
  const margin = LiteGraph.NODE_TITLE_HEIGHT + GAP, x = source.pos[0];
  for (let y = source.pos[1]; ;) {
    const obstacle = graph.nodes.find(({ pos, size }) =>
      pos[0] < x + width && x < pos[0] + size[0] && pos[1] < y + height + margin - 1 && y < pos[1] + size[1] + margin);
    if (!obstacle) return [x, y];
    y = obstacle.pos[1] - height - margin;
  }
}
