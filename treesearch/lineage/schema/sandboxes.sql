create table sandboxes (
    id text primary key,
    tree text not null references trees on delete cascade,
    node text not null,
    state text not null,
    recovered integer not null default 0,
    dormant integer not null default 0,
    reboot integer not null default 0,
    network text,  -- JSON; SQL's null means that of its tree
    source text not null,
    options text not null,
    echo text not null,
    token text not null,
    traffic_token text,
    key text unique,  -- as `SandboxSpec.stored_key` gives it
    expires real,
    since real not null,
    created real not null,
    request text  -- what a retry under its key must repeat
);
create index sandboxes_by_node on sandboxes (node);
create index sandboxes_by_tree on sandboxes (tree);
create index sandboxes_by_expiry on sandboxes (expires) where expires is not null;

create table snapshots (
    project text not null,
    name text not null,
    tree text not null references trees on delete cascade,
    node text not null,
    sandbox text not null,
    reboot integer not null,
    created real not null,
    primary key (project, name)
);
create index snapshots_by_tree on snapshots (tree);

-- In a tree that was made for a sandbox: its root, and the nodes that only served a pause, a fork or a snapshot.
create table transients (
    node text primary key references nodes (id) on delete cascade,
    tree text not null,
    sandbox text not null
);
create index transients_by_tree on transients (tree);

-- The keys of commands, each with a node that holds its effects or, if it is not `finished`, a part of them.
create table command_keys (
    seq integer primary key,
    sandbox text not null references sandboxes on delete cascade,
    node text not null,
    key text not null,
    digest text not null,
    finished integer not null,
    result blob
);
create index command_keys_by_key on command_keys (sandbox, key);
