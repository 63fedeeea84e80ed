// One chart by step, drawn by dygraphs. A point stands for one or more steps: the line goes through
// their mean, and a band reaches to their extremes.

import { el, fill } from './dom.js';
import { compact, number, whole } from './format.js';

export const MARKS = {
  checkpoint: { label: 'checkpoint', glyph: '■', tone: 'good' },
  overflow: { label: 'overflow', glyph: '▲', tone: 'warn' },
  spike: { label: 'spike', glyph: '◆', tone: 'bad' },
  lost_worker: { label: 'lost worker', glyph: '✕', tone: 'odd' },
  rollback: { label: 'rollback', glyph: '◀', tone: 'pink' },
};
const MARK_HEIGHT = 11;

// The library's own legend has inline styles, which the page's policy forbids.
Dygraph.PLUGINS = Dygraph.PLUGINS.filter((plugin) => plugin !== Dygraph.Plugins.Legend);

const colour = (tone) => getComputedStyle(document.documentElement).getPropertyValue(`--${tone}`).trim();

// Returns dygraphs' rows: a step, and then each line's [low, mean, high].
function rowsOf(lines) {
  const rows = new Map();
  lines.forEach((line, column) => {
    for (const point of line.points.filter((one) => one[line.key])) {
      if (!rows.has(point.step)) rows.set(point.step, [point.step, ...lines.map(() => null)]);
      rows.get(point.step)[column + 1] = point[line.key];
    }
  });
  return [...rows.values()].sort((a, b) => a[0] - b[0]);
}

// The ticks of a logarithmic axis, as dygraphs asks for them.
function powersOfTwo(low, high, pixels, ...rest) {
  const [first, last] = [Math.ceil(Math.log2(low)), Math.floor(Math.log2(high))];
  if (!(last > first)) return Dygraph.numericLinearTicks(low, high, pixels, ...rest);
  const stride = Math.ceil((last - first + 1) / Math.max(1, pixels / 32));
  return Array.from({ length: Math.floor((last - first) / stride) + 1 }, (_, index) => 2 ** (first + index * stride))
    .map((v) => ({ v, label: compact(v) }));
}

export class Chart {
  #plot;
  #readout = el('div.readout', { 'aria-live': 'off' });
  #empty = el('p.faint', {}, 'Nothing yet.');
  #graph = null;
  #lines = [];
  #rows = [];
  #marked = [];
  #selected = null;
  #onZoom;
  #isLogarithmic;

  // `onZoom` is given the steps that the reader wants to see, or null for all.
  constructor(title, onZoom, isLogarithmic = false) {
    this.#onZoom = onZoom;
    this.#isLogarithmic = isLogarithmic;
    this.#plot = el('div.plot', {
      tabindex: 0,
      role: 'application',
      'aria-label': `${title}. Arrows read the points, plus and minus zoom, and 0 shows all.`,
      keydown: (event) => this.#onKey(event),
      dblclick: () => onZoom(null),
      focus: () => this.#readout.setAttribute('aria-live', 'polite'),
      blur: () => { this.#readout.setAttribute('aria-live', 'off'); this.#select(null); },
    });
    this.node = el('section.card', { 'data-chart': title }, el('h2', {}, title), this.#readout, this.#plot, this.#empty);
  }

  // Each line is {label, tone, points, key}. `marked` are the points whose marks are drawn, and
  // `steps` is the range of the axis.
  show(lines, marked, steps) {
    [this.#lines, this.#marked, this.#rows] = [lines, marked, rowsOf(lines)];
    this.#plot.hidden = this.#rows.length === 0;
    this.#empty.hidden = !this.#plot.hidden;
    if (!this.#plot.hidden) {
      const options = this.#options(steps);
      if (this.#graph) this.#graph.updateOptions({ ...options, file: this.#rows });
      else this.#graph = new Dygraph(this.#plot, this.#rows, options);
    }
    this.#select(this.#selected);
  }

  destroy() { this.#graph?.destroy(); }

  #options(steps) {
    const names = this.#lines.map((_, index) => `line${index}`);
    const isSparse = (line) => line.points.filter((point) => point[line.key]).length <= 60;
    const hasZero = this.#rows.some((row) => row.slice(1).some((value) => value && value[0] <= 0));
    return {
      labels: ['step', ...names],
      series: Object.fromEntries(this.#lines.map((line, index) =>
        [names[index], { color: colour(line.tone), drawPoints: isSparse(line) }])),
      customBars: true, fillAlpha: 0, connectSeparatedPoints: true, strokeWidth: 1.6, pointSize: 2.5,
      logscale: this.#isLogarithmic && !hasZero,
      dateWindow: steps, valueRange: null, xRangePad: 6, yRangePad: 16, rightGap: 14,
      gridLineColor: colour('line'), axisLineColor: colour('line'), gridLineWidth: 1,
      axes: {
        x: { drawGrid: false, pixelsPerLabel: 70, axisLabelFormatter: (step) => (Number.isInteger(step) ? compact(step) : '') },
        y: { axisLabelWidth: 52, pixelsPerLabel: 32, axisLabelFormatter: compact, ticker: this.#isLogarithmic && !hasZero ? powersOfTwo : Dygraph.numericLinearTicks },
      },
      underlayCallback: (context, area, graph) => { this.#drawBands(context, area, graph); this.#drawMarks(context, area, graph); },
      highlightCallback: (event, step) => this.#describe(this.#selected = step),
      unhighlightCallback: () => this.#describe(this.#selected = null),
      zoomCallback: (first, last) => { if (this.#graph.isZoomed('x')) this.#zoom(first, last); },
    };
  }

  // As a bar for each point, since the tip of a filled band would be too thin to see.
  #drawBands(context, area, graph) {
    const width = Math.min(3, Math.max(1.5, area.w / this.#rows.length));
    context.save();
    context.globalAlpha = 0.4;
    this.#lines.forEach((line, index) => {
      context.fillStyle = colour(line.tone);
      context.beginPath();
      for (const [step, ...values] of this.#rows.filter((row) => row[index + 1])) {
        const [bottom, , top] = values[index].map((value) => graph.toDomYCoord(value));
        context.rect(graph.toDomXCoord(step) - width / 2, top, width, bottom - top);
      }
      context.fill();
    });
    context.restore();
  }

  // Each kind has a row of its own at the top. Its glyphs keep apart, so that many do not blur.
  #drawMarks(context, area, graph) {
    context.save();
    Object.assign(context, { font: `${MARK_HEIGHT}px sans-serif`, textAlign: 'center', textBaseline: 'top' });
    let top = area.y;
    for (const [kind, { glyph, tone }] of Object.entries(MARKS)) {
      const places = this.#marked.filter((point) => point.marks[kind]).map((point) => graph.toDomXCoord(point.step));
      context.fillStyle = colour(tone);
      let last = -Infinity;
      for (const x of places) {
        if (x - last < MARK_HEIGHT) continue;
        context.globalAlpha = 1;
        context.fillText(glyph, last = x, top);
        context.globalAlpha = 0.3;
        if (kind !== 'checkpoint' && places.length <= area.w / 40) context.fillRect(x - 0.5, top + MARK_HEIGHT, 1, area.h);
      }
      if (places.length > 0) top += MARK_HEIGHT;
    }
    context.restore();
  }

  // Says what the lines have at `step`, or with null at their ends.
  #describe(step) {
    const row = this.#rows.find((one) => one[0] === step);
    const marks = Object.entries(this.#marked.find((point) => point.step === step)?.marks ?? {});
    fill(this.#readout, row && `step ${whole(step)}: `, this.#lines.flatMap((line, index) => {
      const value = (row ?? this.#rows.findLast((one) => one[index + 1]))?.[index + 1];
      if (!value) return [];
      const [low, mean, high] = value.map(number);
      return [el(`span.toned.${line.tone}`, {}, `● ${line.label}`), ` ${mean}${row && low !== high ? ` (${low} to ${high})` : ''}  `];
    }), marks.map(([kind, count]) => ` · ${MARKS[kind].label}${count > 1 ? ` ×${count}` : ''}`));
  }

  #select(step) {
    const index = this.#rows.findIndex((row) => row[0] === step);
    if (index >= 0) this.#graph.setSelection(index);
    else this.#graph?.clearSelection();
    this.#describe(this.#selected = index >= 0 ? step : null);
  }

  #zoom(first, last) {
    const from = Math.max(0, Math.floor(first));
    this.#onZoom([from, Math.max(from + 4, Math.ceil(last))]);
  }

  #onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const steps = this.#rows.map((row) => row[0]);
    const at = this.#selected === null ? steps.length : steps.indexOf(this.#selected);
    const move = (index) => this.#select(steps[Math.min(steps.length - 1, Math.max(0, index))]);
    const [first, last] = this.#graph.xAxisRange();
    const centre = this.#selected ?? last;
    const scale = (by) => this.#zoom(centre - (centre - first) * by, centre + (last - centre) * by);
    const stride = event.shiftKey ? 20 : 1;
    const action = {
      ArrowLeft: () => move(at - stride), ArrowRight: () => move(at + stride),
      Home: () => move(0), End: () => move(steps.length),
      '+': () => scale(0.5), '=': () => scale(0.5), '-': () => scale(2), 0: () => this.#onZoom(null),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
