-- A ledger in format 1, which every later release must open. Never edit it.
BEGIN TRANSACTION;
CREATE TABLE allocations (
    id TEXT PRIMARY KEY,
    plugin TEXT NOT NULL,
    target TEXT NOT NULL,
    state TEXT NOT NULL,
    created REAL NOT NULL,
    announced INTEGER NOT NULL,
    allocation TEXT NOT NULL,
    notes TEXT NOT NULL
);
INSERT INTO "allocations" VALUES('0123','p','kubelet','held',5.5,1,'{"id": "0123", "resource": "example.com/thing", "ids": ["a1"], "devices": [{"id": "a", "healthy": false, "reason": "hot", "numa": [0, 1], "parent": "p", "attributes": {"n": 1, "on": true}, "edits": {"nodes": [{"host_path": "/dev/a", "container_path": "/dev/b", "permissions": "r"}], "mounts": [{"host_path": "/m", "container_path": "/m", "read_only": true}], "env": {"K": "\u00e9"}, "annotations": {"a.b/c": "d"}, "cdi": ["example.com/gpu=0"], "volumes": [{"name": "v", "container_path": "/v", "driver": "nfs", "read_only": true, "remove": true}], "runtime": "runc"}, "replica_ids": ["a1", "a2"], "busy": true}], "pool_edits": {"nodes": [{"host_path": "/dev/a", "container_path": "/dev/b", "permissions": "r"}], "mounts": [{"host_path": "/m", "container_path": "/m", "read_only": true}], "env": {"K": "\u00e9"}, "annotations": {"a.b/c": "d"}, "cdi": ["example.com/gpu=0"], "volumes": [{"name": "v", "container_path": "/v", "driver": "nfs", "read_only": true, "remove": true}], "runtime": "runc"}, "owner": {"kind": "pod", "id": "u", "name": "n", "namespace": "s", "container": "c"}, "params": {"p": [1]}, "memo": {"m": null}, "accepts": ["env"]}','{"n": [1]}');
COMMIT;
PRAGMA user_version = 1;
