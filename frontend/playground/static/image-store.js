// Keeps images in IndexedDB, since one phone photo would fill localStorage.
//
// Tabs share the store, and cannot tell which images the others hold. So images go by age.

const KEPT_MS = 7 * 24 * 3600 * 1000;
const TIMEOUT_MS = 30_000;

let database;

export const loadImage = (id) => transact("readonly", (urls) => urls.get(id));

export const storeImage = (id, url) =>
  transact("readwrite", (urls, lastUsed) => {
    urls.put(url, id);
    lastUsed.put(Date.now(), id);
  });

/** Marks these images as in use, and deletes those that no tab has used for a week. */
export const sweepImages = (idsInUse) =>
  transact("readwrite", (urls, lastUsed) => {
    for (const id of idsInUse) lastUsed.put(Date.now(), id);
    lastUsed.openCursor().onsuccess = ({ target: { result: cursor } }) => {
      if (cursor && Date.now() - cursor.value > KEPT_MS) {
        urls.delete(cursor.key);
        cursor.delete();
      }
      cursor?.continue();
    };
  });

/** Resolves, once the transaction has committed, to the result of the request that `use` returns. */
async function transact(mode, use) {
  const names = ["urls", "lastUsed"];
  const transaction = (await (database ??= open(names))).transaction(names, mode);
  const request = use(...names.map((name) => transaction.objectStore(name)));
  await settled(transaction, "complete", "abort");
  return request?.result;
}

async function open(names) {
  const request = indexedDB.open("vergence-images");
  request.onupgradeneeded = () => names.forEach((name) => request.result.createObjectStore(name));
  await settled(request, "success", "error");
  return request.result;
}

function settled(target, success, failure) {
  return new Promise((resolve, reject) => {
    target.addEventListener(success, resolve);
    target.addEventListener(failure, reject);
    setTimeout(reject, TIMEOUT_MS);
  });
}
