/** One self-contained page. Its content travels as JSON and becomes text nodes, so no name can turn into markup. */
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import type UPlot from 'uplot';

export interface Series {
  readonly label: string;
  /** In rising order of x. */
  readonly points: readonly (readonly [x: number, y: number | null])[];
  readonly style: 'line' | 'dots' | 'both' | 'dashes';
  /** Series with the same number have the same colour. */
  readonly colour: number;
}

export interface Chart {
  readonly title: string;
  readonly axes: readonly [x: string, y: string];
  readonly isLogarithmic: boolean;
  readonly series: readonly Series[];
  /** Labelled vertical lines. */
  readonly marks?: readonly { readonly x: number; readonly label: string }[];
}

export interface Section {
  readonly title: string;
  readonly notes?: readonly string[];
  readonly charts?: readonly Chart[];
  readonly table?: { readonly head?: readonly string[]; readonly rows: readonly (readonly string[])[] };
}

const TITLE = 'Ridgepoint report';
const POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'";
const STYLE = `
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 1140px; margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2rem 0 .5rem; border-bottom: 1px solid #d5dae1 }
p { color: #55606e; margin: .3rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto; margin: .5rem 0 }
th, td { text-align: left; padding: 2px 10px; vertical-align: top }
body > table tr:nth-child(even) { background: #f5f7f9 }
td:first-child { white-space: nowrap }
.figure { text-align: right; white-space: nowrap }
.charts { display: flex; flex-wrap: wrap; gap: 16px; margin: 1rem 0 }
.uplot { font-family: inherit } .uplot .u-title { font-size: 14px }
.uplot .u-legend { font-size: 12px } .uplot .u-legend th { padding: 2px; font-weight: 400 }
.uplot .u-legend.u-inline.u-live th::after { content: none } .uplot .u-legend .u-series:first-child th { display: none }`;

/** Runs in the page, from its own text, so it may refer to nothing outside itself. */
function draw(Plot: typeof UPlot, sections: readonly Section[]): void {
  const COLOURS = ['#1f6feb', '#d9480f', '#2b8a3e', '#9c36b5', '#e0a100', '#0c8599', '#d6336c', '#795548', '#1c2430'];
  const LOGARITHMIC = 3;
  const add = (parent: Element, tag: string, text = ''): HTMLElement =>
    parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
  const brief = (value: number | null): string =>
    value === null ? '' : value.toLocaleString('en-US', { notation: 'compact', maximumSignificantDigits: 3 });

  function drawMarks(plot: UPlot, marks: Chart['marks'] = []): void {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.setLineDash([4, 4]);
    Object.assign(ctx, { strokeStyle: '#55606e', lineWidth: 1, textBaseline: 'top', textAlign: 'left' });
    const lefts = marks.map(({ x }) => plot.valToPos(x, 'x', true));
    for (const left of lefts) ctx.strokeRect(left, bbox.top, 0, bbox.height);
    const rowHeight = 15 * devicePixelRatio;
    for (const [row, { label }] of marks.entries()) {
      const { width } = ctx.measureText(label);
      const fitsRight = lefts[row] + 4 + width < bbox.left + bbox.width;
      const [left, top] = [lefts[row] + (fitsRight ? 4 : -4 - width), bbox.top + rowHeight * row];
      ctx.fillStyle = '#ffffffd9';
      ctx.fillRect(left - 1, top - 1, width + 2, rowHeight);
      ctx.fillStyle = '#55606e';
      ctx.fillText(label, left, top);
    }
    ctx.restore();
  }

  function drawChart(parent: HTMLElement, { title, axes, isLogarithmic, series, marks = [] }: Chart): void {
    const columns = series.map(({ points }) => [points.map(([x]) => x), points.map(([, y]) => y)]);
    // The marks get an empty series, so that the axis reaches them.
    const marked = [marks.map(({ x }) => x), marks.map(() => null)];
    const data = Plot.join([...columns, marked] as UPlot.AlignedData[]).slice(0, series.length + 1);
    const scale = isLogarithmic ? { distr: LOGARITHMIC } : {};
    const isDecade = (tick: number): boolean => Math.abs(Math.log10(tick) - Math.round(Math.log10(tick))) < 1e-9;
    const lines = series.map(({ label, style, colour }): UPlot.Series => {
      const stroke = COLOURS[colour % COLOURS.length];
      const points = { show: style === 'dots' || style === 'both', size: 7, fill: stroke };
      const look = { width: style === 'dots' ? 0 : 2, dash: style === 'dashes' ? [6, 4] : undefined, points };
      return { label, stroke, spanGaps: true, value: (_, value) => brief(value), ...look };
    });
    const options: UPlot.Options = {
      ...{ title, width: Math.min(560, parent.clientWidth), height: 300 },
      legend: {
        markers: {
          fill: (_, index) => (series[index - 1].style === 'dashes' ? 'none' : (lines[index - 1].stroke as string)),
          dash: (_, index) => (series[index - 1].style === 'dashes' ? 'dashed' : 'solid'),
        },
      },
      scales: {
        x: { time: false, ...scale },
        y: isLogarithmic ? scale : { range: (_, __, top) => [0, 1.1 * top || 1] },
      },
      axes: axes.map((label, index) => ({
        label,
        size: index === 0 ? 28 : 50,
        values: (_, ticks) => ticks.map((tick) => (!isLogarithmic || isDecade(tick) ? brief(tick) : '')),
        grid: { stroke: '#eef0f3', width: 1 },
        ticks: { show: false },
        labelSize: 20,
      })),
      series: [{ label: axes[0], value: (_, value) => brief(value) }, ...lines],
      hooks: { draw: [(plot) => drawMarks(plot, marks)] },
    };
    new Plot(options, data as UPlot.AlignedData, parent);
  }

  function drawTable({ head, rows }: NonNullable<Section['table']>): void {
    const grid = add(document.body, 'table');
    const looks = head?.map((_, column) => (rows.every((cells) => /^\d/.test(cells[column])) ? 'figure' : ''));
    for (const cells of head ? [head, ...rows] : rows) {
      const row = add(grid, 'tr');
      for (const [column, cell] of cells.entries())
        add(row, cells === head ? 'th' : 'td', cell).className = looks?.[column] ?? '';
    }
  }

  for (const { title, notes = [], charts = [], table } of sections) {
    add(document.body, 'h2', title);
    for (const note of notes) add(document.body, 'p', note);
    if (table) drawTable(table);
    const gallery = Object.assign(add(document.body, 'div'), { className: 'charts' });
    for (const chart of charts) drawChart(gallery, chart);
  }
}

export function pageOf(sections: readonly Section[]): string {
  const asset = (name: string): string =>
    readFileSync(createRequire(import.meta.url).resolve(`uplot/dist/${name}`), 'utf8');
  const content = JSON.stringify(sections).replaceAll('<', '\\u003c');
  return [
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
    `<meta http-equiv="Content-Security-Policy" content="${POLICY}"><title>${TITLE}</title>`,
    `<style>${asset('uPlot.min.css')}${STYLE}</style><body><h1>${TITLE}</h1>`,
    `<script>${asset('uPlot.iife.min.js')}</script>`,
    `<script>(${draw})(uPlot, ${content})</script></body></html>\n`,
  ].join('\n');
}
