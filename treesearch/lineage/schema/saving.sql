-- This data directory's name in the repository, and the repository's id once it has been reached.
create table identity (server text not null, repository text);
insert into identity (server) values (lower(hex(randomblob(8))));

-- How much of each tree the repository has. The row outlives its tree until the log has been deleted too.
create table saved_trees (
    tree text primary key,
    log text not null unique,
    log_name text not null,
    entries integer not null default 0,
    whole_entry integer not null default 0,  -- the last that held the whole tree
    saved_seq integer not null default 0,
    saved_cursor integer not null default 0,
    project text not null default 'default'
);

-- The rows that have changed since. Triggers fill it, so no writer can forget to.
create table unsaved (
    mark integer primary key autoincrement,
    tree text not null,
    kind text not null,
    id text not null,
    unique (tree, kind, id)
);

create view changing as select tree, kind, id from unsaved;
create trigger note_change instead of insert on changing
when exists (select 1 from saved_trees where tree = new.tree) begin
    delete from unsaved where tree = new.tree and kind = new.kind and id = new.id;
    insert into unsaved (tree, kind, id) values (new.tree, new.kind, new.id);
end;

create trigger tree_updated after update on trees begin
    insert into changing select new.id, 'tree', '';
end;
create trigger tree_payload_updated after update on tree_payloads begin
    insert into changing select new.tree, 'tree_payload', '';
end;
create trigger node_added after insert on nodes begin
    insert into changing select new.tree, 'new', new.id;
end;
create trigger node_updated after update on nodes begin
    insert into changing select new.tree, 'node', new.id;
end;
create trigger node_purged after delete on nodes begin
    insert into changing select old.tree, 'node', old.id;
end;
create trigger node_payload_updated after update on node_payloads begin
    insert into changing select tree, 'payload', id from nodes where seq = new.seq;
end;
create trigger blob_removed after delete on blobs begin
    insert into changing select tree, 'blobs', id from nodes where id = old.owner;
end;
create trigger backup_added after insert on backups begin
    insert into changing select new.tree, 'backup', new.key;
end;
