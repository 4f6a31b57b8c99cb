// The sidebar panel.
import { ask, button, confirm, h, hint, milliseconds, size, toast } from "./common.js";
import { isOptedOut, optOut, speedUp } from "./workflow.js";

const REFRESH_MS = 2000;
const PARTS = ["totals", "switch", "workflow", "computer", "speed", "kernels", "advice", "fallbacks", "cache", "trusted", "grant"];
const ATTENTION = ["Default", "Fastest exact", "Fastest"];

function chart(timings) {
  if (!timings.length) return [hint("Each kind of block is timed when it first runs. Queue a workflow to see it here.")];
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

function fallbacks(status) {
  const blocks = new Map();
  for (const { block, reason } of status.fallbacks) blocks.set(reason, [...(blocks.get(reason) ?? []), block]);
  const reasons = [...blocks].map(([reason, names]) => {
    const count = names.length === 1 ? "1 block" : `${names.length} blocks`;
    return h("details", { className: "quickstep-item" }, h("summary", {}, `${count}: ${reason}.`), hint(names.join(", ")));
  });
  const all = [...reasons, ...status.notes.map((note) => h("p", {}, note))];
  return all.length ? all : [hint("Nothing has had to run uncompiled.")];
}

function kernels(calls) {
  if (!calls.length) return [hint("Set attention to “Fastest exact” or “Fastest”, and queue a workflow to see the kernels here.")];
  const row = ({ name, seconds, error, is_chosen: isChosen, dropped }) => [
    h("tr", { className: isChosen ? "chosen" : "" }, h("td", {}, isChosen ? `${name} (in use)` : name),
      h("td", {}, seconds === null ? "" : milliseconds(seconds)), h("td", {}, error === null ? "" : `${(100 * error).toFixed(2)}%`)),
    ...(dropped ? [h("tr", {}, h("td", { colSpan: 3, className: "quickstep-hint" }, `Not used, because ${dropped}.`))] : []),
  ];
  return calls.map(({ model, call, kernels }) => h("table", { className: "quickstep-item" }, h("caption", {}, `${model}: ${call}`),
    h("tr", {}, ["Kernel", "Time", "Error"].map((name) => h("th", {}, name))), kernels.flatMap(row)));
}

export class Panel {
  constructor(container) {
    this.shown = new Map();
    this.parts = Object.fromEntries(PARTS.map((name) => [name, h("div")]));
    const { totals, speed, cache, trusted, grant } = this.parts;
    const heading = (text) => h("h3", {}, text);
    this.root = h("div", { className: "quickstep-panel" },
      h("h2", {}, "Quickstep"), totals,
      heading("Speeding up"), this.parts.switch, this.parts.workflow, button("Speed up this workflow", speedUp),
      heading("This computer"), this.parts.computer,
      heading("Time for one call"), speed,
      heading("Attention"), this.parts.kernels, this.parts.advice,
      heading("Not compiled"), this.parts.fallbacks,
      heading("Cache"), cache,
      heading("Trusted repositories"), trusted, grant,
      heading("Reporting a problem"), button("Copy diagnostics", () => this.copyDiagnostics()));
    container.replaceChildren(this.root);
    this.refresh();
    ask("computer").then(({ next_step: step }) => this.show("computer", step, () => [hint(step ?? "There is nothing more to install.")]));
  }

  async refresh() {
    try {
      const status = await ask("status");
      const { builds, compiled_calls: compiled, eager_calls: eager } = status;
      const share = Math.floor((100 * compiled) / (compiled + eager));
      const text = compiled + eager ? `${share}% of block calls ran compiled since ComfyUI started.` : "No workflow has used it yet.";
      this.show("totals", text, () => [hint(text)]);
      this.show("speed", status.timings, chart);
      this.show("fallbacks", { fallbacks: status.fallbacks, notes: status.notes }, fallbacks);
      this.show("kernels", status.attention, kernels);
      this.showWorkflow();
      if (builds !== this.builds) this.showOverview(await ask("overview"));
      this.builds = builds;
    } catch (error) {
      this.show("totals", error.message, () => [hint(`ComfyUI did not answer: ${error.message}`)]);
    }
    setTimeout(() => this.root.isConnected && this.refresh(), REFRESH_MS);
  }

  // Redraws a part only when its data changes, which keeps open details and typed text.
  show(name, data, draw) {
    if (this.shown.get(name) === JSON.stringify(data)) return;
    this.shown.set(name, JSON.stringify(data));
    this.parts[name].replaceChildren(...draw(data));
  }

  showWorkflow() {
    this.show("workflow", [this.isEverywhere, isOptedOut()], ([isOn, checked]) => {
      const box = h("input", { type: "checkbox", checked, onchange: () => { optOut(box.checked); this.showWorkflow(); } });
      return isOn ? [h("label", { className: "quickstep-row" }, box, "But not this workflow")] : [];
    });
  }

  showSwitch(settings) {
    const set = (change) => ask("switch", change).then((overview) => this.showOverview(overview), (error) => {
      toast("error", error.message);
      this.shown.delete("switch");
      this.showSwitch(settings);
    });
    this.isEverywhere = settings.everywhere;
    this.show("switch", settings, ({ everywhere, attention, fixed }) => {
      const box = h("input", { type: "checkbox", checked: everywhere, disabled: "everywhere" in fixed, onchange: () => set({ everywhere: box.checked }) });
      const choice = h("select", { disabled: "attention" in fixed, onchange: () => set({ attention: choice.value }) },
        ATTENTION.map((name) => h("option", { selected: name === attention }, name)));
      return [
        h("label", { className: "quickstep-row" }, box, "Speed up every workflow"),
        ...(everywhere ? [h("label", { className: "quickstep-row" }, "Attention", choice)] : []),
        ...Object.values(fixed).map((variable) => hint(`The server's variable ${variable} has set this.`)),
      ];
    });
    this.showWorkflow();
  }

  showOverview({ cache, trusted, may_trust: mayTrust, switch: settings, missing_kernels: advice }) {
    this.showSwitch(settings);
    this.show("advice", advice, () => advice.map((text) => h("p", {}, text)));
    const line = (text, ...controls) => h("div", { className: "quickstep-row spread" }, h("span", {}, text), controls);
    this.show("cache", cache, () => [
      line(`${cache.packages} builds, ${size(cache.bytes)} of ${size(cache.limit)}`, button("Clear", () => this.clearCache())),
    ]);
    this.show("trusted", trusted, () => trusted.length
      ? trusted.map((name) => line(name, mayTrust ? button("Remove", () => this.setTrust(name, false)) : []))
      : [hint("None. “Load AOTI Blocks” loads only from these.")]);
    this.show("grant", mayTrust, () => {
      if (!mayTrust) return [hint("Trust can be granted only on the machine that runs ComfyUI, with the command quickstep trust.")];
      const input = h("input", { placeholder: "owner/name", ariaLabel: "Repository to trust" });
      return [h("div", { className: "quickstep-row" }, input, button("Trust", () => this.grant(input)))];
    });
  }

  async clearCache() {
    if (await confirm("Clear Quickstep's cache?", "Each model will build its blocks again, which takes a few minutes.")) {
      this.showOverview(await ask("cache/clear", {}));
    }
  }

  async grant(input) {
    const name = input.value.trim();
    const warning = `${name} holds native code. Once loaded, it can do anything that you can do on this computer. ` +
      "Go on only if you trust its owner.";
    if (name && (await confirm("Trust this repository?", warning))) {
      await this.setTrust(name, true);
      input.value = "";
    }
  }

  async setTrust(name, trusted) {
    this.showOverview(await ask("trust", { name, trusted }));
  }

  async copyDiagnostics() {
    const text = JSON.stringify(await ask("diagnostics"), null, 2);
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text);
      toast("success", "The diagnostics are on the clipboard.");
    } else {  // a page that another machine serves over plain HTTP has no clipboard
      this.root.querySelector("textarea")?.remove();
      this.root.appendChild(h("textarea", { value: text, readOnly: true, rows: 8 })).select();
    }
  }
}
