// The parts of the panel that only show something. Each function turns data from the server into elements.
import { button, copy, counted, h, hint, milliseconds } from "./common.js";

const BACKENDS = {
  aoti: "The best compiler that works here is aoti.",
  inductor: "The best compiler that works here is inductor.",
  torchscript: "The only compiler that works here is torchscript, which gains the least.",
};
const WITHOUT_NETWORKS = {
  running: "A job is running. Quickstep has not been used in it yet.",
  done: "Quickstep did not run in the last job. It was not asked for, or ComfyUI reused earlier results.",
  cancelled: "The last job was cancelled before Quickstep ran.",
  failed: "The last job failed before Quickstep ran.",
};

const details = (title, ...content) => h("details", {}, h("summary", {}, title), ...content);

// `earlier` are the networks of earlier jobs that are still being prepared.
export function lastRun({ job, earlier, notes }, offerTrust) {
  const network = ({ title, lines: [headline, ...lines], attention, details: how, reasons }) => h("div", { className: "quickstep-item" },
    h("div", { className: "quickstep-row spread" }, h("span", {}, title), h("b", {}, headline)),
    [...lines, ...attention].map((line) => h("p", {}, line)),
    how.length + reasons.length ? details("Details", how.map(hint),
      reasons.map(({ reason, blocks }) => hint(`${counted(blocks.length, "block")} not compiled, because ${reason}: ${blocks.join(", ")}`))) : []);
  const { message, untrusted } = job?.failure ?? {};
  const empty = job ? WITHOUT_NETWORKS[job.state] : "Nothing has run yet. Tick the box below, or click the button, and queue a workflow.";
  const preparing = new Map(earlier.flatMap(({ title, background }) => background.map((line) => [title, line])));
  for (const { title, background } of job?.networks ?? []) if (background.length) preparing.delete(title);
  return [
    ...(message ? [h("p", {}, message)] : []),
    ...(untrusted && offerTrust ? [button("Trust it", () => offerTrust(untrusted))] : []),
    ...(job?.networks.length || message ? job.networks.map(network) : [hint(empty)]),
    ...[...preparing].map(([title, line]) => hint(`${title}, of an earlier job. ${line}`)),
    ...notes.map((note) => hint(note)),
  ];
}

// Messages put a command between backticks.
function withCommands(text) {
  return text.split("`").map((piece, index) => (index % 2
    ? h("div", { className: "quickstep-row" }, h("code", {}, piece), button("Copy", () => copy(piece, "The command is")))
    : h("p", {}, piece.replace(/^[.,] ?/, ""))));
}

export function computer({ machine, best, next_step: step, features }) {
  const facts = [machine.card ?? "No graphics card in use", `torch ${machine.torch}`, machine.installation];
  return [
    ...(best ? [hint(facts.join(", ")), h("p", {}, BACKENDS[best])] : []),
    ...(features?.cache ? [h("p", {}, `${features.cache}.`)] : []),
    ...(step ? [h("b", {}, "The next step"), ...withCommands(step)] : [h("p", {}, "There is nothing more to install.")]),
  ];
}

export function chart(timings) {
  if (!timings.length) return [hint("Nothing has been timed yet.")];
  const longest = Math.max(...timings.flatMap((row) => [row.eager_seconds, row.compiled_seconds]));
  const bar = (kind, label, seconds) => {
    const fill = h("span", { className: `quickstep-bar ${kind}` });
    fill.style.width = `${(70 * seconds) / longest}%`;
    return h("div", { className: "quickstep-row", title: label }, fill, milliseconds(seconds));
  };
  const key = (kind, label) => h("span", {}, h("span", { className: `quickstep-bar ${kind}` }), label);
  const rows = timings.toSorted((a, b) => b.eager_seconds - a.eager_seconds).map((row) => {
    const gain = `${(row.eager_seconds / row.compiled_seconds).toFixed(2)}×`;
    const title = h("div", { className: "quickstep-row spread" }, h("span", {}, row.block), h("b", {}, gain));
    return h("div", { className: "quickstep-item" }, title,
      bar("eager", "Without Quickstep", row.eager_seconds), bar("compiled", "Compiled", row.compiled_seconds));
  });
  return [h("div", { className: "quickstep-key" }, key("eager", "Without Quickstep"), key("compiled", "Compiled")), ...rows];
}

export function kernels(calls) {
  if (!calls.length) return [hint("Set attention to “Fastest exact” or “Fastest”, and queue a workflow to compare the ways of computing it on your card.")];
  const row = ({ name, seconds, error, is_chosen: isChosen, dropped }) => [
    h("tr", { className: isChosen ? "chosen" : "" }, h("td", {}, isChosen ? `${name} (won)` : name),
      h("td", {}, seconds === null ? "" : milliseconds(seconds)), h("td", {}, error === null ? "" : `${(100 * error).toFixed(2)}%`)),
    ...(dropped ? [h("tr", {}, h("td", { colSpan: 3, className: "quickstep-hint" }, `Not used, because ${dropped}.`))] : []),
  ];
  return calls.map(({ model, call, kernels }) => h("table", { className: "quickstep-item" }, h("caption", {}, `${model}: ${call}`),
    h("tr", {}, ["Kernel", "Time", "Error"].map((name) => h("th", {}, name))), kernels.flatMap(row)));
}
