create table templates (
    id text primary key,
    name text not null,
    current integer not null,  -- an older version stays while a tree stands on it
    version text not null,     -- what it was made from, to tell when it is out of date
    manifest text not null,
    derived integer not null,  -- whether it may use blobs that it does not own
    metadata text not null default '{}',
    created real not null,
    project text not null default '',     -- empty for those that the server makes, which every project sees
    node text,                            -- the one that it was made from, or its build's last step
    stored integer not null default 0,    -- bytes of its own
    inherited integer not null default 0  -- bytes that the node and its ancestors stored
);
create unique index templates_by_name on templates (project, name) where current;
create index templates_by_project on templates (project, version, node, stored, inherited);
