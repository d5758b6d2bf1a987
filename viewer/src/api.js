// Sends requests to the server.

import { byId } from "./dom.js";

/** @typedef {Record<string, string | number | boolean | null>} Query */

/** @param {Query} query */
function encode(query) {
  const given = Object.entries(query).filter(([, value]) => value !== null);
  return new URLSearchParams(given.map(([key, value]) => [key, String(value)])).toString();
}

/**
 * Sends a request. If it fails, this shows the reason on the page and returns undefined.
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {Query} query
 * @returns {Promise<Answers[Name] | undefined>}
 */
export async function ask(name, query = {}) {
  const problem = byId("problem");
  try {
    const response = await fetch(`_/${name}?${encode(query)}`);
    if (response.ok) {
      if (problem.dataset.name === name || !problem.dataset.name) problem.hidden = true;
      return await response.json();
    }
    problem.textContent = await response.text();
    problem.dataset.name = name;
  } catch {
    problem.textContent = "The server does not answer. Is memgauge view still running?";
    problem.dataset.name = "";
  }
  problem.hidden = false;
}

/**
 * Returns a function that requests `name` with a query and passes the response to `show`. Only one
 * request runs at a time, and an unchanged query is not sent again, so fast scrolling cannot build
 * up a queue.
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {(answer: Answers[Name], query: Query) => unknown} show
 */
export function follow(name, show) {
  /** @type {Query} */
  let wanted = {};
  /** @type {string | null} */
  let asked = null;
  let isBusy = false;
  return async (/** @type {Query} */ query) => {
    wanted = query;
    while (!isBusy && asked !== encode(wanted)) {
      const own = wanted;
      isBusy = true;
      asked = encode(own);
      const answer = await ask(name, own);
      if (answer !== undefined) await show(answer, own);
      isBusy = false;
      if (answer === undefined) {
        // The next call sends it again, as the page does once the server answers.
        asked = null;
        return;
      }
    }
  };
}
