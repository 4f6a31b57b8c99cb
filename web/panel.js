// The sidebar panel.
import { ask, button, confirm, copy, counted, h, hint, prompt, size, toast } from "./common.js";
import { Compare } from "./compare.js";
import { recent, update } from "./jobs.js";
import { chart, computer, kernels, lastRun } from "./sections.js";
import { isOptedOut, optOut, speedUp } from "./workflow.js";

const REFRESH_MS = 2000;
const PARTS = ["silence", "run", "switch", "workflow", "computer", "advice", "speed", "kernels", "cache", "trusted", "grant"];
const ATTENTION = ["Default", "Fastest exact", "Fastest"];

export class Panel {
  constructor() {
    this.shown = new Map();
    const parts = this.parts = Object.fromEntries(PARTS.map((name) => [name, h("div", { className: `quickstep-${name}` })]));
    const heading = (text) => h("h3", {}, text);
    this.root = h("div", { className: "quickstep-panel" },
      h("h2", {}, "Quickstep"), parts.silence,
      heading("Last run"), parts.run,
      heading("Speeding up"), parts.switch, parts.workflow, button("Speed up this workflow", speedUp),
      heading("What do you gain?"), new Compare().root,
      heading("This computer"), parts.computer, parts.advice,
      heading("Cache"), parts.cache,
      heading("Trusted repositories"), parts.trusted, parts.grant,
      heading("Measurements"), h("details", {}, h("summary", {}, "All since ComfyUI started"),
        hint("A block is a layer that the model repeats. These are the times of one call."), parts.speed, parts.kernels),
      heading("Reporting a problem"), hint("The diagnostics hold no names of people, repositories or folders, and no passwords."),
      button("Copy diagnostics", () => this.copyDiagnostics()));
    recent.addEventListener("change", () => this.showRun());
    this.showRun();
  }

  // ComfyUI may ask for this again at any time.
  mount(container) {
    if (this.root.parentNode === container) return;
    container.replaceChildren(this.root);
    this.computer = null;
    if (!this.isRefreshing) this.refresh();
  }

  async refresh() {
    this.isRefreshing = this.root.isConnected || !this.isRefreshing;
    if (!this.isRefreshing) return;
    try {
      const [status, overview] = await Promise.all([ask("status"), ask("overview")]);
      this.show("speed", status.timings, chart);
      this.show("kernels", status.attention, kernels);
      this.showOverview(overview);
      if (!this.computer || status.builds !== this.builds) this.computer = await ask("computer");
      this.builds = status.builds;
      this.show("computer", this.computer, computer);
      if (recent.jobs.some((job) => !job.is_final)) update();  // the switch sends no events
      this.show("silence", null, () => []);
      this.showRun();
    } catch (error) {
      this.computer = null;
      this.show("silence", error.message, () => [hint(`ComfyUI did not answer: ${error.message}`)]);
    }
    setTimeout(() => this.refresh(), REFRESH_MS);
  }

  showRun() {
    const said = this.computer?.next_step ? "slower_backend" : null;  // "This computer" has that advice
    const notes = recent.notes.filter((_, index) => !said || recent.codes[index] !== said);
    const earlier = recent.jobs.slice(0, -1).filter((job) => !job.is_final).flatMap((job) => job.networks);
    const offerTrust = this.isLocked ? null : (name) => this.changeTrust(name, true);
    this.show("run", { job: recent.jobs.at(-1), earlier, notes, isLocked: this.isLocked }, (data) => lastRun(data, offerTrust));
  }

  // Redraws a part only when its data changes, which keeps typed text. Details that were open stay so.
  show(name, data, draw) {
    if (this.shown.get(name) === JSON.stringify(data)) return;
    this.shown.set(name, JSON.stringify(data));
    const part = this.parts[name], wereOpen = [...part.querySelectorAll("details")].map((each) => each.open);
    part.replaceChildren(...draw(data));
    part.querySelectorAll("details").forEach((each, index) => { each.open = Boolean(wereOpen[index]); });
  }

  showWorkflow() {
    this.show("workflow", [this.isEverywhere, isOptedOut()], ([isOn, checked]) => {
      const box = h("input", { type: "checkbox", checked, onchange: () => { optOut(box.checked); this.showWorkflow(); } });
      return isOn ? [h("label", { className: "quickstep-row" }, box, "But not this workflow")] : [];
    });
  }

  showSwitch(settings, isLocked) {
    const set = (change) => ask("switch", change).then((overview) => this.showOverview(overview), (error) => {
      toast("error", error.message);
      this.shown.delete("switch");
      this.showSwitch(settings, isLocked);
    });
    this.isEverywhere = settings.everywhere;
    this.show("switch", [settings, isLocked], ([{ everywhere, attention, backend, repositories, fixed }]) => {
      const box = h("input", { type: "checkbox", checked: everywhere, disabled: isLocked || "everywhere" in fixed, onchange: () => set({ everywhere: box.checked }) });
      const choice = h("select", { disabled: isLocked || "attention" in fixed, onchange: () => set({ attention: choice.value }) },
        ATTENTION.map((name) => h("option", { selected: name === attention }, name)));
      return [
        h("label", { className: "quickstep-row" }, box, "Speed up every workflow"),
        h("label", { className: "quickstep-row" }, "Attention", choice),
        ...(everywhere && backend !== "auto" ? [hint(`The backend is ${backend}.`)] : []),
        ...(everywhere && repositories.length ? [hint(`Compiled blocks are loaded from ${repositories.join(", ")}.`)] : []),
        ...(isLocked ? [hint("This server's settings, cache and trusted repositories are locked.")] : []),
        ...Object.values(fixed).map((variable) => hint(`The server's variable ${variable} has set this.`)),
      ];
    });
    this.showWorkflow();
  }

  showOverview({ cache, downloads, trusted, trusted_by_variable: fixed, trust_problems: problems, switch: settings, is_locked: isLocked, missing_kernels: advice }) {
    this.isLocked = isLocked;
    this.showSwitch(settings, isLocked);
    this.show("advice", advice, () => advice.map((text) => h("p", {}, text)));
    const line = (text, ...controls) => h("div", { className: "quickstep-row spread" }, h("span", {}, text), ...controls);
    this.show("cache", cache, () => [
      line(`${counted(cache.packages, "build")}, ${size(cache.bytes)} of ${size(cache.limit)}`, isLocked ? [] : button("Clear", () => this.clearCache())),
      hint(`Downloads of “Load AOTI Blocks” are not counted or cleared here. They are in ${downloads}.`),
    ]);
    this.show("trusted", [trusted, problems], () => [
      ...trusted.map((name) => line(name, fixed.includes(name) ? hint("From QUICKSTEP_TRUST") : isLocked ? [] : button("Remove", () => this.changeTrust(name, false)))),
      ...problems.map((text) => h("p", {}, text)),
      ...(trusted.length + problems.length ? [] : [hint("None. Only loading compiled blocks needs them.")]),
    ]);
    this.show("grant", null, () => {
      if (isLocked) return [];
      const submit = button("Trust", () => this.grant(input));
      const onkeydown = (event) => {
        if (event.key !== "Enter" || event.isComposing) return;
        event.preventDefault();  // or the same key would answer the dialog
        submit.click();
      };
      const input = h("input", { placeholder: "owner/name", ariaLabel: "Repository to trust", onkeydown });
      return [h("div", { className: "quickstep-row" }, input, submit)];
    });
  }

  async clearCache() {
    if (await confirm("Clear Quickstep's cache?", "Each model will be compiled and timed again, which takes a few minutes.")) {
      this.showOverview(await ask("cache/clear", {}));
    }
  }

  async grant(input) {
    if (input.value.trim() && await this.changeTrust(input.value, true)) input.value = "";
  }

  // The server's console shows a code for the change, which proves that its owner asks. Says whether it was made.
  async changeTrust(typed, trusted) {
    const { name } = await ask("trust/check", { name: typed, trusted });
    const scope = name.endsWith("/*") ? `${name} covers all repositories of ${name.slice(0, -2)}, even later ones. Each` : name;
    const risk = `${scope} holds native code. Once loaded, it can do anything that you can do on this computer. ` +
      "Go on only if you trust its owner.";
    const request = "Paste the code that has just appeared in the window in which ComfyUI was started.";
    const code = await prompt(trusted ? "Trust this repository?" : `Stop trusting ${name}?`, trusted ? `${risk} ${request}` : request);
    if (!code) return false;
    const { warning, ...overview } = await ask("trust", { name, trusted, code });
    this.showOverview(overview);
    if (warning) toast("warn", warning);
    return true;
  }

  async copyDiagnostics() {
    const report = { front_end: window.__COMFYUI_FRONTEND_VERSION__, ...(await ask("diagnostics")) };
    await copy(JSON.stringify(report, null, 2), "The diagnostics are");
  }
}
