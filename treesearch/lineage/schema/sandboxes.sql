create table sandboxes (
    id text primary key,
    tree text not null references trees on delete cascade,
    node text not null,
    state text not null,
    recovered integer not null default 0,
    network text,  -- JSON; SQL's null means that of its tree
    created real not null
);
create index sandboxes_by_node on sandboxes (node);
create index sandboxes_by_tree on sandboxes (tree);
