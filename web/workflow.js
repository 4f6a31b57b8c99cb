// Changes to the open workflow: adding our nodes, and keeping it out of the switch.
import { app } from "../../scripts/app.js";
import { activeTab, ask, counted, rootGraph, toast } from "./common.js";

// The gap leaves room for a node's status. The newer renderer also draws a node taller than its size says.
const GAP = 70, STATUS_HEIGHT = 90, TALLER = 1.4;
const TOOLBAR_HEIGHT = 90, SETTLE_MS = 500, BYPASSED = 4, UNET = "ApplyStableFastUnet";
const unseen = new WeakSet();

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
    // A workflow stores its nodes' order. Left to the next run, the new order would be a step of its own for Undo.
    for (const graph of [rootGraph(), ...rootGraph().subgraphs.values()]) graph.updateExecutionOrder();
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
async function findPlaces() {
  const { output } = await app.graphToPrompt();
  const links = (inputs) => Object.fromEntries(Object.entries(inputs).filter(([, value]) => Array.isArray(value)));
  const nodes = Object.entries(output).map(([id, { class_type, inputs }]) => [id, { class_type, inputs: links(inputs) }]);
  const graph = rootGraph(), workflow = activeTab();
  const answer = await ask("places", { prompt: Object.fromEntries(nodes) });
  if (workflow !== activeTab() || graph !== rootGraph()) return null;
  return { ...answer, places: withNodes(answer.places), output };
}

const idsOf = (type, output) => Object.keys(output).filter((id) => output[id].class_type === type);
const nodesOf = (type, output) => idsOf(type, output).map((id) => nodesOnPath(id).at(-1));

// Say whether a node of this type lies before or after another, following the inputs called "model".
function isAlongModel(type, id, output) {
  const chain = (key) => (Array.isArray(output[key]?.inputs.model) ? [key, ...chain(output[key].inputs.model[0])] : [key]);
  return idsOf(type, output).some((other) => chain(id).includes(other) || chain(other).includes(id));
}

// Put each place's node in the place of its id. Copies of a subgraph share their nodes.
function withNodes(places) {
  const found = places.map((place) => ({ ...place, id: place.node, node: nodesOnPath(place.node).at(-1) })).filter((place) => place.node);
  return found.filter((a, index) => index === found.findIndex((b) => a.node === b.node && a.slot === b.slot));
}

// Each change waits for the one before it, or both would find the same places.
let lastChange = Promise.resolve();
const inTurn = (change) => (...parameters) => (lastChange = lastChange.catch(() => {}).then(() => change(...parameters)));

export const speedUp = inTurn(async () => {
  const found = await findPlaces();
  if (!found) return;
  const open = found.places.filter((place) => !bypassedAfter(place));
  for (const node of found.places.map(bypassedAfter).filter(Boolean)) {
    toast("info", `“${node.title}” is there already, but bypassed. Select it, and press Ctrl+B.`);
  }
  if (!found.places.length) {
    toast("info", found.sources ? "Each model here has a Quickstep node, or another compile node, already." : "This workflow loads no model that Quickstep can speed up.");
  }
  if (!open.length) return;
  asOneStep(() => show(open.map((place) => insert(place, place.add, { attention: found.switch.attention }))));
  const hidden = open.filter((place) => place.node.graph !== rootGraph()).length;
  toast("success", `Added ${counted(open.length, "node")}${hidden ? `, ${hidden} inside subgraphs` : ""}. Undo takes ${open.length > 1 ? "them" : "it"} out.`);
});

// Make the workflow run as one of Compare's contenders did. Its nodes go after the `modelPlaces` of that result.
export const applyContender = inTurn(async ({ name, change }, modelPlaces) => {
  const found = await findPlaces();
  if (!found) return;
  if (modelPlaces.some(({ node, type }) => nodesOnPath(node).at(-1)?.type !== type)) {
    throw new Error("The workflow has changed since it was compared. Compare it again.");
  }
  const isSwitchedOn = found.switch.everywhere && !isOptedOut();
  const needsOurs = change.uses_quickstep && (!isSwitchedOn || Object.keys(change.our_inputs).length > 0);
  const ourPlaces = needsOurs ? found.places : [];
  if (!ourPlaces.length && !change.nodes.length && !Object.keys(change.our_inputs).length) {
    return toast("info", "The workflow runs like this already.");
  }
  asOneStep(() => {
    // A node that is there already gets the new inputs. A second one would fight with it.
    for (const each of change.nodes) nodesOf(each.class_type, found.output).forEach((node) => setInputs(node, each.inputs));
    const lacking = ({ id }) => change.nodes.filter((each) => !isAlongModel(each.class_type, id, found.output)).toReversed();
    const added = withNodes(modelPlaces).flatMap((place) => lacking(place).map((each) => insert(place, each.class_type, each.inputs)));
    for (const place of ourPlaces) {
      const node = bypassedAfter(place) ?? insert(place, place.add, {});
      setInputs(node, { attention: found.switch.attention });
      node.mode = LiteGraph.ALWAYS;
      added.push(node);
    }
    for (const node of [...nodesOf(UNET, found.output), ...added.filter((each) => each.type === UNET)]) setInputs(node, change.our_inputs);
    show(added);
  });
  toast("success", `Applied “${name}”. Undo takes it back.`);
});

const linksFrom = (node, slot) => [...node.graph.links.values()].filter((link) => link.origin_id == node.id && link.origin_slot === slot);

// Find a bypassed node of ours that the place's output passes through. The server sees no bypassed node.
function bypassedAfter({ node, slot, add }) {
  const seen = new Set(), waiting = linksFrom(node, slot), { type } = node.outputs[slot];
  for (let link; (link = waiting.pop());) {
    const target = node.graph.getNodeById(link.target_id);
    if (!target || seen.has(target)) continue;
    if (target.type === add && target.mode === BYPASSED) return target;
    seen.add(target);
    target.outputs?.forEach((output, index) => output.type === type && waiting.push(...linksFrom(target, index)));
  }
  return null;
}

function setInputs(node, inputs) {
  for (const [name, value] of Object.entries(inputs)) {
    const widget = node.widgets?.find((each) => each.name === name);
    if (widget && widget.value !== value) widget.value = value;
  }
}

function insert({ node: source, slot }, type, inputs) {
  const { graph } = source, added = LiteGraph.createNode(type);
  const targets = linksFrom(source, slot).map((link) => ({ ...link.resolve(graph), slot: link.target_slot, reroute: link.parentId }));
  added.pos = freePlace(graph, source, added.size);
  graph.add(added);
  setInputs(added, inputs);
  source.connect(slot, added, 0);
  for (const { inputNode, subgraphOutput, slot, reroute } of targets) {
    if (subgraphOutput) subgraphOutput.connect(added.outputs[0], added, reroute);
    // A link may lead nowhere. And a node that is not installed is saved with the links that it came with.
    else if (inputNode?.isSubgraphNode?.() || (inputNode && inputNode.type in LiteGraph.registered_node_types)) added.connect(0, inputNode, slot, reroute);
  }
  return added;
}

// Bring new nodes into view: now if their graph is open, and otherwise when it is next entered.
function show(nodes) {
  for (const node of nodes) unseen.add(node.graph);
  showNewNodes();
}

export function showNewNodes() {
  if (unseen.delete(app.canvas.graph)) setTimeout(fitView, SETTLE_MS);
}

// ComfyUI's own command would fit the nodes to the whole canvas, which lies partly under the sidebar and the toolbars.
function fitView() {
  const { graph, ds, canvas } = app.canvas, whole = canvas.getBoundingClientRect();
  const free = document.querySelector(".graph-canvas-panel")?.getBoundingClientRect() ?? whole;
  const boxes = [...graph.nodes, graph.inputNode, graph.outputNode].filter(Boolean);
  if (!boxes.length) return;
  const low = [0, 1].map((axis) => Math.min(...boxes.map(({ pos }) => pos[axis])) - GAP);
  const high = [0, 1].map((axis) => Math.max(...boxes.map(({ pos, size }) => pos[axis] + size[axis])) + GAP);
  const [left, top] = [free.left - whole.left, Math.max(free.top - whole.top, TOOLBAR_HEIGHT)];
  ds.scale = Math.max(ds.min_scale, Math.min(ds.scale, free.width / (high[0] - low[0]), (whole.height - top) / (high[1] - low[1])));
  [ds.offset[0], ds.offset[1]] = [left / ds.scale - low[0], top / ds.scale - low[1]];
  app.canvas.setDirty(true, true);
}

// Go up from the source until no node is in the way.
function freePlace(graph, source, [width, ownHeight]) {
  const height = ownHeight * TALLER + STATUS_HEIGHT, margin = LiteGraph.NODE_TITLE_HEIGHT + GAP / 2, x = source.pos[0];
  for (let y = source.pos[1]; ;) {
    const obstacle = graph.nodes.find(({ pos, size }) =>
      pos[0] < x + width && x < pos[0] + size[0] && pos[1] < y + height + margin - 1 && y < pos[1] + size[1] + margin);
    if (!obstacle) return [x, y];
    y = obstacle.pos[1] - height - margin;
  }
}
