"""The Hugging Face Hub's datasets on loopback, as `huggingface_hub` expects them. The files lie on a second server."""

import contextlib
import hashlib
import json
import re
import time
from collections import Counter
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from shard_server import Handler, Server, serving

_ROUTE = re.compile(r"/(api/)?datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+))?/?(.*)")


class Hub(Server):
    """`tokens[repo]` makes a dataset private. `limits` are for each `window` of seconds by `clock`."""

    def __init__(self, storage):
        super().__init__(HubHandler)
        self.storage, storage.usual = storage, self.check_signature
        self.commits, self.folders, self.tokens, self.renamed = {}, {}, {}, {}
        self.clock, self.window, self.lifetime = time.time, 300, 3600
        self.limits, self.used, self.counts = {"api": 500, "resolvers": 3000}, Counter(), Counter()

    def commit(self, repo, files, branch="main", folder=None):
        """Make `files` the whole of a branch. They are kept in `storage.files`, under `folder`."""
        commit = hashlib.sha1(f"{repo} {len(self.folders)}".encode()).hexdigest()
        self.commits[repo, branch] = self.commits[repo, commit] = commit
        self.folders[commit] = f"{folder or commit}/"
        self.storage.files |= {self.folders[commit] + name: content for name, content in files.items()}
        return commit

    def check_signature(self, handler):
        expires = float(dict(parse_qsl(urlsplit(handler.path).query)).get("Expires", "inf"))
        return (403, {}, b"<Error><Code>AccessDenied</Code></Error>") if expires < self.clock() else None


class HubHandler(Handler):
    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, headers, body=b""):
        super().reply(status, headers, b"" if self.command == "HEAD" else body)

    def answer(self, path, query, fault):
        hub = self.server
        is_api, repo, action, revision, name = (
            unquote(part or "") for part in _ROUTE.match(self.path.split("?")[0]).groups()
        )
        kind = "api" if is_api else "resolvers"
        window, spent = divmod(hub.clock(), hub.window)
        with hub.changed:
            hub.used[kind, window] += 1
            left = hub.limits[kind] - hub.used[kind, window]
            hub.counts[kind if left >= 0 else "refused"] += 1
        headers = {"RateLimit": f'"{kind}";r={max(left, 0)};t={int(hub.window - spent)}'}
        if left < 0:
            return self.reply(429, headers)
        if repo in hub.renamed:
            return self.reply(307, {"Location": self.path.replace(repo, hub.renamed[repo])})
        allowed = repo not in hub.tokens or self.headers["Authorization"] == f"Bearer {hub.tokens[repo]}"
        if not allowed or (repo, "main") not in hub.commits:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.commits.get((repo, revision or "main"))):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        headers["X-Repo-Commit"] = commit
        if action == "resolve":
            return self.resolve(hub.folders[commit] + name, headers)
        if action == "tree":
            return self.tree(hub.folders[commit], name, query, headers, fault)
        self.send_body(200, headers, json.dumps({"id": repo, "sha": commit}).encode(), fault)

    def resolve(self, path, headers):
        hub = self.server
        if (content := hub.storage.files.get(path)) is None:
            return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        signature = urlencode({"Expires": hub.clock() + hub.lifetime, "Signature": "SECRET"})
        headers |= {"X-Linked-Size": len(content), "X-Linked-ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        self.reply(302, headers | {"Location": f"{hub.storage.url}/{quote(path)}?{signature}"})

    def tree(self, root, folder, query, headers, fault):
        hub, prefix, entries = self.server, f"{folder}/".lstrip("/"), {}
        for path, content in hub.storage.files.items():
            if path.startswith(root + prefix):
                steps = path[len(root + prefix) :].split("/")
                for depth in range(1, len(steps) + 1) if query.get("recursive", "").lower() == "true" else [1]:
                    entries[prefix + "/".join(steps[:depth])] = len(content) if depth == len(steps) else None
        if not entries:
            return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        start = int(query.get("cursor", 0))
        if (stop := start + hub.page_size) < len(entries):
            following = urlencode(query | {"cursor": stop})
            headers["Link"] = f'<{hub.url}{self.path.partition("?")[0]}?{following}>; rel="next"'
        page = [
            {"type": "directory" if size is None else "file", "oid": "0" * 40, "size": size or 0, "path": path}
            for path, size in sorted(entries.items())[start:stop]
        ]
        self.send_body(200, headers, json.dumps(page).encode(), fault)


@contextlib.contextmanager
def serving_hub():
    with serving() as storage, serving(Hub(storage)) as hub:
        yield hub
