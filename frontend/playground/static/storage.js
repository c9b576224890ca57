// Web storage, which throws when it is full, and when the browser blocks cookies.

/** Calls `use` with sessionStorage or localStorage, by name. Returns null if that fails. */
export function withStorage(name, use) {
  try {
    return use(window[name]);
  } catch {
    return null;
  }
}
