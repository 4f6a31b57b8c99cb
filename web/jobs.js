// What Quickstep did in ComfyUI's recent jobs, and which of them belongs to the open workflow.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { ask, activeTab, rootGraph } from "./common.js";

const CLAIMS = "Quickstep.jobs", MAX_KEPT = 300;

// The jobs from the oldest on, and the messages of the last with their codes. Its "change" event follows each update.
export const recent = Object.assign(new EventTarget(), { jobs: [], notes: [], codes: [] });

// Two tabs may hold copies of one workflow, so we note the tab from which each job was queued. A reload keeps its path.
const tabs = new Map(JSON.parse(sessionStorage.getItem(CLAIMS) ?? "[]").map(([job, path]) => [job, { path }]));

// Save As makes a new tab, whose workflow has a new id. By its path, this holds the job of the tab that was saved.
const savedAs = new Map();

export function jobOfOpenWorkflow() {
  const graph = rootGraph(), tab = activeTab(), inherited = savedAs.get(tab?.path);
  return recent.jobs.findLast(({ prompt_id: id, workflow }) => id === inherited || (workflow.id === graph.id &&
    (tabs.has(id) ? tabs.get(id).path === tab?.path : workflow.nodes === graph.nodes.length)));
}

export function followJobs() {
  const { queuePrompt } = api;
  api.queuePrompt = async function (...parameters) {
    const tab = activeTab(), answer = await queuePrompt.apply(this, parameters);
    if (tab && answer?.prompt_id) tabs.set(answer.prompt_id, tab);
    return answer;
  };
  app.extensionManager.workflow.$onAction?.(({ name, args: [tab, path] }) => {
    if (name === "saveAs" && tab === activeTab()) savedAs.set(path, jobOfOpenWorkflow()?.prompt_id);
  });
  addEventListener("pagehide", () => {
    sessionStorage.setItem(CLAIMS, JSON.stringify([...tabs].slice(-MAX_KEPT).map(([job, tab]) => [job, tab.path])));
  });
  // ComfyUI sends "status" to every browser when it connects, and when a job starts or ends.
  for (const event of ["quickstep.status", "status"]) api.addEventListener(event, update);
  update();
}

let isAsking = false, isOutdated = false;

// One request at a time, so that a slow answer can't replace a later one.
export async function update() {
  isOutdated = true;
  if (isAsking) return;
  for (isAsking = true; isOutdated;) {
    isOutdated = false;
    const { jobs, notes, note_codes: codes = [] } = await ask("jobs").catch(() => ({ jobs: [], notes: [] }));
    // An ended job stays after it has left the server's list. One that was still at work may have died with its server.
    const known = new Map([...recent.jobs, ...jobs].map((job) => [job.prompt_id, job]));  // each keeps its place
    const kept = [...known.values()].filter((job) => job.is_final || jobs.includes(job));
    Object.assign(recent, { jobs: kept.slice(-MAX_KEPT), notes, codes });
    recent.dispatchEvent(new Event("change"));
  }
  isAsking = false;
}
