// Shows the view that the address names, and keeps it up to date.
//
// A view is {nodes, load(), destroy()}. `load` fetches and shows, and is called every two seconds
// while the tab can be seen.

import { forgetToken, getOverview, hasToken, keepToken } from './api.js';
import { compareView } from './compare.js';
import { jobView } from './job.js';
import { overviewView } from './overview.js';

const POLL_MILLISECONDS = 2000;
const byId = (id) => document.getElementById(id);
const main = document.querySelector('main');

let view = null;
let timer = 0;
let isGreeted = false;

function say(trouble) {
  byId('trouble').hidden = !trouble;
  if (byId('trouble').textContent !== trouble) byId('trouble').textContent = trouble;
}

function askForToken(why) {
  say(why);
  forgetToken();
  isGreeted = false;
  main.hidden = byId('sign-out').hidden = true;
  byId('caller').textContent = '';
  byId('sign-in').hidden = false;
  byId('token').focus();
}

async function greet() {
  const overview = await getOverview();
  byId('version').textContent = overview.version;
  byId('caller').textContent = overview.caller;
  byId('sign-out').hidden = !overview.has_tokens;
  isGreeted = true;
}

async function refresh() {
  clearTimeout(timer);
  if (main.hidden) return;
  const asked = view;
  try {
    await Promise.all([asked.load(), isGreeted || greet()]);
    if (asked === view) { say(''); main.dataset.loaded = ''; }
  } catch (error) {
    if (main.hidden || asked !== view) return;
    if (error.status === 401 || (error.status === 403 && hasToken())) return askForToken(hasToken() ? error.message : '');
    say(error.status ? error.message : `No answer from Halfstep, which may have stopped. Trying again. (${error.message})`);
  }
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || refresh(), POLL_MILLISECONDS);
}

function route() {
  const [, kind, names = ''] = location.hash.split('/');
  const ids = names.split(',').map((name) => new URLSearchParams(`id=${name}`).get('id'));
  view?.destroy?.();
  view = kind === 'jobs' ? jobView(ids[0], refresh) : kind === 'compare' ? compareView(ids, refresh) : overviewView();
  delete main.dataset.loaded;
  main.replaceChildren(...view.nodes);
  refresh();
}

const prefersDark = matchMedia('(prefers-color-scheme: dark)');
function applyTheme() {
  const choice = byId('theme').value;
  localStorage.setItem('theme', choice);
  document.documentElement.dataset.theme = choice !== 'system' ? choice : prefersDark.matches ? 'dark' : 'light';
  if (view) refresh();  // The charts have their colours painted in.
}

byId('theme').value = localStorage.getItem('theme') ?? 'system';
byId('theme').addEventListener('change', applyTheme);
prefersDark.addEventListener('change', applyTheme);
byId('sign-out').addEventListener('click', () => { askForToken(''); route(); });
byId('sign-in').addEventListener('submit', (event) => {
  event.preventDefault();
  keepToken(byId('token').value);
  byId('token').value = '';
  byId('sign-in').hidden = true;
  main.hidden = false;
  route();
  main.focus();
});
addEventListener('hashchange', () => { route(); main.focus({ preventScroll: true }); scrollTo(0, 0); });
document.addEventListener('visibilitychange', () => document.hidden || refresh());
applyTheme();
route();
