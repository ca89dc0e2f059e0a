-- A dump of a store that release 0.5.0 (commit 880e822) wrote. Never edit or regenerate it.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE marks (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "marks" VALUES('ec35b45b5636d32b552d2973268cacd4','{"mark": {"kind": "none", "label": ""}, "path": "../pool/red/1.png", "turn": 3, "pending": true}');
INSERT INTO "marks" VALUES('aae6af370b24830b42d849ef812fa1f5','{"mark": {"kind": "class", "label": "blue"}, "path": "../ex/blue/0.png", "turn": 1, "pending": false}');
INSERT INTO "marks" VALUES('5c2b8be14bef7aa1714e72be98efe7b7','{"mark": {"kind": "class", "label": "red"}, "path": "../ex/red/0.png", "turn": 1, "pending": false}');
INSERT INTO "marks" VALUES('5b6240a5cf8ace5f006fd44c9292c5c7','{"mark": {"kind": "class", "label": "red"}, "path": "../pool/red/0.png", "turn": 2, "pending": false}');
INSERT INTO "marks" VALUES('03ed90638bd55b173a230b98ee33d2b0','{"mark": {"kind": "open", "label": ""}, "path": "../pool/blue/0.png", "turn": 5, "pending": false}');
INSERT INTO "marks" VALUES('5bfc1ebf72fe1fcb20a2b7d2798c6036','{"mark": {"kind": "skip", "label": ""}, "path": "../pool/blue/1.png", "turn": 6, "pending": true}');
INSERT INTO "marks" VALUES('6f3220d43c9a8df4a1e08ab85ffc476d','{"mark": {"kind": "class", "label": "blue"}, "path": "../pool/blue/2.png", "turn": 7, "pending": true}');
CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "notes" VALUES('taken','["5c2b8be14bef7aa1714e72be98efe7b7 red", "aae6af370b24830b42d849ef812fa1f5 blue", "wren"]');
INSERT INTO "notes" VALUES('vouched','{"5b6240a5cf8ace5f006fd44c9292c5c7": "red"}');
INSERT INTO "notes" VALUES('spot_check','{"drawn": [{"key": "5bfc1ebf72fe1fcb20a2b7d2798c6036", "label": "blue", "unknown": false}, {"key": "6f3220d43c9a8df4a1e08ab85ffc476d", "label": "blue", "unknown": false}, {"key": "03ed90638bd55b173a230b98ee33d2b0", "label": "blue", "unknown": false}, {"key": "f66a1382d5b90c342907b4eaefe017eb", "label": "red", "unknown": false}], "labelled": 2, "unlabelled": 4, "members": {"blue": ["aae6af370b24830b42d849ef812fa1f5"], "red": ["5c2b8be14bef7aa1714e72be98efe7b7", "5b6240a5cf8ace5f006fd44c9292c5c7"]}}');
INSERT INTO "notes" VALUES('in_model','["blue", "red"]');
INSERT INTO "notes" VALUES('table','"6a55c97ba09aa4ce962ce800a39ce85569328306775fd0d962fddc4acb1f8ea2"');
INSERT INTO "notes" VALUES('classes','["blue", "red", "wren"]');
COMMIT;
