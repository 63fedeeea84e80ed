// Builds elements. A string always becomes a text node, so nothing from a job is read as markup.

export function el(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split('.');
  const node = document.createElement(name);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === 'function') node.addEventListener(key, value);
    else if (value !== false) node.setAttribute(key, value === true ? '' : value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat().filter((child) => child !== undefined && child !== false);

// Gives `parent` these children, unless it shows the same already. The keyboard's focus moves to the
// new element that has the same `data-focus`.
export function fill(parent, ...children) {
  const fresh = el('div', {}, ...children);
  if (fresh.innerHTML === parent.innerHTML) return;
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.focus;
  parent.replaceChildren(...fresh.childNodes);
  if (key) parent.querySelector(`[data-focus="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

export const card = (title, ...children) => el('section.card', {}, el('h2', {}, title), ...children);

// A box that scrolls, by keyboard too.
export const scroller = (label) => el('div.scroll', { tabindex: 0, role: 'group', 'aria-label': label });

export const nothing = (text) => el('p.faint', {}, text);

export function table(headings, rows) {
  return el('table', {},
    el('thead', {}, el('tr', {}, headings.map((text) => el('th', { scope: 'col' }, text)))),
    el('tbody', {}, rows.map((cells) => el('tr', {}, cells.map((cell) => el('td', {}, cell))))));
}

// A bar of parts, each as [share of the whole, tone].
export function bar(...parts) {
  return el('div.bar', { 'aria-hidden': 'true' }, parts.map(([share, tone]) => {
    const part = el(`span.${tone}`);
    part.style.width = `${(100 * Math.min(1, Math.max(0, share || 0))).toFixed(1)}%`;
    return part;
  }));
}

export const tile = (label, figure, detail) =>
  el('div.card', {}, el('div.faint', {}, label), el('div.figure', {}, figure), el('div.faint', {}, detail));

const STATE_TONES = { running: 'accent', succeeded: 'good', failed: 'bad', cancelled: 'grey', paused: 'grey' };
export const stateBadge = (state) => el(`span.badge.${STATE_TONES[state] ?? 'warn'}`, {}, state);
