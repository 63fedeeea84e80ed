// Calls the coordinator. The token lives in this tab alone.

export const hasToken = () => sessionStorage.getItem('token') !== null;
export const forgetToken = () => sessionStorage.removeItem('token');
// A header cannot carry other characters, and no token has them.
export const keepToken = (token) => sessionStorage.setItem('token', token.trim().replace(/[^ -~]/g, '?'));

// Returns the answer's JSON, or throws an error that has the HTTP `status`, if there was one.
async function call(method, path) {
  const headers = { 'X-Halfstep-Page': '1' };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem('token')}`;
  const response = await fetch(`/api/${path}`, { method, headers, signal: AbortSignal.timeout(60_000) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

const job = (id) => `jobs/${encodeURIComponent(id)}`;

export const getOverview = () => call('GET', 'overview');
export const getJob = (id) => call('GET', job(id));
export const order = (id, command) => call('POST', `${job(id)}/${command}`);
// `steps` is [first, last], or null for all.
export const getCurves = (id, steps) =>
  call('GET', `${job(id)}/curves${steps ? `?from=${steps[0]}&to=${steps[1]}` : ''}`);
