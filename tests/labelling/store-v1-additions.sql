-- The keys that were added to format version 1 after release 0.5.0. Apply it after store-v1.sql.
INSERT INTO notes VALUES
  ('renames', '[{"old": "robin", "new": "wren", "is_merge": true, "is_undo": false}]'),
  ('tables', '{"0123456789abcdef": "6a55c97ba09aa4ce962ce800a39ce855"}'),
  ('spot_checks', '[{"drawn": [{"key": "a", "label": "ok", "unknown": true, "verdict": "reject"}], "labelled": 3, "unlabelled": 9, "members": {"ok": ["b"]}, "pool": ["0123456789ab"]}]');
