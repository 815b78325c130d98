create table templates (
    id text primary key,
    name text not null,
    current integer not null,  -- an older version stays while a tree stands on it
    version text not null,     -- what it was made from, to tell when it is out of date
    manifest text not null,
    derived integer not null,  -- whether it may use blobs that it does not own
    metadata text not null default '{}',
    created real not null
);
create unique index templates_by_name on templates (name) where current;
