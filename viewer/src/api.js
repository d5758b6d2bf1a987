// Questions to the server.

import { byId } from "./dom.js";

/** @typedef {Record<string, string | number | boolean | null>} Query */

/** @param {Query} query */
function encode(query) {
  const given = Object.entries(query).filter(([, value]) => value !== null);
  return new URLSearchParams(given.map(([key, value]) => [key, String(value)])).toString();
}

/**
 * Gives nothing if there is no answer, and then says why on the page.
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
 * Gives a function that keeps an answer up to date. It asks one question at a time, and never the
 * same twice, so a fast wheel cannot build up a queue.
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {(answer: Answers[Name], query: Query) => void} show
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
      isBusy = false;
      if (answer !== undefined) show(answer, own);
    }
  };
}
