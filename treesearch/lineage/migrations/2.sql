-- From format 1. It runs in one transaction, with foreign keys off.

-- Names are unique within a project. SQLite changes a constraint only by copying the table.
create table new_trees (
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
    large_bytes integer not null default 0,
    cost real not null default 0,
    created real not null,
    updated real not null,
    unique (project, name)
);
insert into new_trees select
    id, 'default', name, root, origin, template, budget, network, nodes, depth, seconds, bytes, 0, cost,
    created, updated
from trees;
drop table trees;
alter table new_trees rename to trees;
create index trees_by_template on trees (template);
create trigger tree_updated after update on trees begin
    insert into changing select new.id, 'tree', '';
end;

create table new_snapshots (
    project text not null,
    name text not null,
    tree text not null references trees on delete cascade,
    node text not null,
    sandbox text not null,
    reboot integer not null,
    created real not null,
    primary key (project, name)
);
insert into new_snapshots select 'default', name, tree, node, sandbox, reboot, created from snapshots;
drop table snapshots;
alter table new_snapshots rename to snapshots;
create index snapshots_by_tree on snapshots (tree);

alter table templates add column project text not null default '';
alter table templates add column node text;
alter table templates add column stored integer not null default 0;
alter table templates add column inherited integer not null default 0;
update templates set project = 'default' where derived;
drop index templates_by_name;
create unique index templates_by_name on templates (project, name) where current;
create index templates_by_project on templates (project, version, node, stored, inherited);

alter table saved_trees add column project text not null default 'default';
update sandboxes set key = 'default/' || key where key is not null;

create table projects (
    name text primary key,
    max_vms integer,
    max_bytes integer,
    tree_bytes integer not null default 0,
    created real not null
);
insert into projects (name, created) values ('default', cast(strftime('%s') as real));

create trigger tree_counted after insert on trees begin
    update projects set tree_bytes = tree_bytes + new.bytes where name = new.project;
end;
create trigger tree_recounted after update of bytes on trees begin
    update projects set tree_bytes = tree_bytes + new.bytes - old.bytes where name = new.project;
end;
create trigger tree_uncounted after delete on trees begin
    update projects set tree_bytes = tree_bytes - old.bytes where name = old.project;
end;

create table api_keys (
    id text primary key,
    project text not null references projects on delete cascade,
    digest text not null unique,
    read_only integer not null,
    label text not null,
    created real not null
);
update projects set tree_bytes = (select total(bytes) from trees);

alter table sandboxes add column request text;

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

-- The values of format 1 stay in their rows, and count for nothing, so that no tree is put over its budget.
create table large_values (
    seq integer not null references nodes on delete cascade,
    field text not null,
    data blob not null,
    primary key (seq, field)
);
