create table trees (
    id text primary key,
    project text not null references projects,
    name text not null,
    root text not null,
    origin text not null,
    template text not null references templates,
    budget text not null default '{}',
    network text not null default 'null',
    nodes integer not null default 0,
    depth integer not null default 0,
    seconds real not null default 0,
    bytes integer not null default 0,
    large_bytes integer not null default 0,  -- those of `bytes` that are in large_values
    cost real not null default 0,
    created real not null,
    updated real not null,
    unique (project, name)
);
create index trees_by_template on trees (template);

-- Large values stand apart from rows that change at every step, since SQLite rewrites a row whole.
create table tree_payloads (
    tree text primary key references trees on delete cascade,
    metadata text not null default '{}',
    state_version integer not null default 0,
    state text not null default ''
);

create table nodes (
    seq integer primary key autoincrement,
    id text not null unique,
    tree text not null references trees on delete cascade,
    parent text,
    depth integer not null,
    state text not null default 'ready',
    key text,
    stored integer not null default 0,
    reward real,
    prior real,
    estimate real,
    visits integer not null default 0,
    total real not null default 0,
    terminal text,
    pinned integer not null default 0,
    link text,
    state_key text,
    created real not null
);
create index nodes_by_tree on nodes (tree, seq);
create index nodes_by_parent on nodes (parent);
create index nodes_by_reward on nodes (tree, reward desc, seq) where reward is not null;
create index nodes_pinned on nodes (tree) where pinned;
create index nodes_by_link on nodes (link) where link is not null;
create index nodes_by_state_key on nodes (tree, state_key) where state_key is not null;
create unique index nodes_by_key on nodes (tree, key) where key is not null;

create table node_payloads (
    seq integer primary key references nodes on delete cascade,
    manifest text not null,
    size text not null,
    timings text not null,
    scores text not null default '{}',
    action text,
    observation text,
    metadata text not null default '{}'
);

-- A large action, observation or metadata, compressed. Its column in node_payloads then holds only a summary.
create table large_values (
    seq integer not null references nodes on delete cascade,
    field text not null,
    data blob not null,
    primary key (seq, field)
);

-- The node or template that stored each blob. Only it and its descendants can need the blob.
create table blobs (
    owner text not null,
    digest text not null,
    primary key (owner, digest)
) without rowid;
create index blobs_by_digest on blobs (digest);

create table backups (
    tree text not null references trees on delete cascade,
    key text not null,
    node text not null,
    value real not null,
    primary key (tree, key)
) without rowid;

create table events (
    cursor integer primary key autoincrement,
    tree text not null references trees on delete cascade,
    time real not null,
    type text not null,
    node text,
    data text not null
);
create index events_by_tree on events (tree, cursor);
