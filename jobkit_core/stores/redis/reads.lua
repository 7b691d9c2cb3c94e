-- Reads jobs.

local function contents_of(record)
  return record and sub(record, end_of_memberships(record) + 1)
end

function operations.get(ids)
  ids = cjson.decode(ids)
  local contents = fetch(JOBS, ids)
  for position = 1, #ids do contents[position] = contents_of(contents[position]) end
  return rows(contents, fetch(BODIES, ids))
end

-- A job that does not exist has the size 0.
function operations.sizes(ids)
  local sizes = {}
  for position, id in ipairs(cjson.decode(ids)) do
    sizes[position] = call('HSTRLEN', JOBS, id) + call('HSTRLEN', BODIES, id)
  end
  return sizes
end

function operations.heads(paused_kind)
  local heads = {}
  for _, queue in ipairs(call('SMEMBERS', QUEUES)) do
    if call('HEXISTS', PREFIX .. 'entries:' .. paused_kind, queue) == 0 then
      heads[#heads + 1] = { queue, call('ZRANGE', PREFIX .. 'ready:' .. queue, 0, 0)[1] }
    end
  end
  return heads
end

-- Enqueued jobs are indexed by queue, so their state stands for all of those indexes.
local function keys_of(indexes)
  local keys = {}
  for _, index in ipairs(cjson.decode(indexes)) do
    if index == 'state:enqueued' then
      for _, queue in ipairs(call('SMEMBERS', QUEUES)) do keys[#keys + 1] = PREFIX .. 'enqueued:' .. queue end
    else
      keys[#keys + 1] = PREFIX .. index
    end
  end
  return keys
end

function operations.count(indexes, low, high)
  local total = 0
  for _, key in ipairs(keys_of(indexes)) do total = total + call('ZLEXCOUNT', key, low, high) end
  return total
end

local function merge_sorted(some, others, limit, descending)
  local merged, left, right = {}, 1, 1
  while #merged < limit and (some[left] or others[right]) do
    if not others[right] or (some[left] and (some[left] < others[right]) ~= descending) then
      merged[#merged + 1], left = some[left], left + 1
    else
      merged[#merged + 1], right = others[right], right + 1
    end
  end
  return merged
end

local function ids_of(members)
  local ids = {}
  for position, member in ipairs(members) do ids[position] = sub(member, -32) end
  return ids
end

local function contains(record, body, text, fold)
  return text == '' or find(fold == '' and body or string.lower(body .. record), text, 1, true)
end

-- Scans the union of the indexes from `start` towards `stop`, for at most `limit` jobs or `bytes`. Returns the jobs
-- whose body contains `text`, and the last member that it scanned if more may follow. With `fold`, it searches the
-- record too, and both in lower case.
function operations.range(indexes, start, stop, limit, order, bytes, text, fold)
  local members, descending = {}, order == 'descending'
  limit = tonumber(limit)
  for _, key in ipairs(keys_of(indexes)) do
    local more = call(descending and 'ZREVRANGEBYLEX' or 'ZRANGEBYLEX', key, start, stop, 'LIMIT', 0, limit)
    members = merge_sorted(members, more, limit, descending)
    if #members == limit then stop = '(' .. members[limit] end
  end
  local contents, bodies = fetch_jobs(ids_of(members), bytes)
  local seen = #contents
  for position = 1, seen do
    local record = contents[position]
    contents[position] = record and contains(record, bodies[position], text, fold) and contents_of(record) or false
  end
  return { rows(contents, bodies), (seen < #members or seen == limit) and members[seen] or nil }
end

-- The ids of the jobs that have waited longest in a queue, whatever their priority.
function operations.longest_waiting(queue, limit)
  local key, members, from = PREFIX .. 'ready:' .. queue, {}, '-'
  limit = tonumber(limit)
  while true do
    local head = call('ZRANGEBYLEX', key, from, '+', 'LIMIT', 0, 1)[1]
    if not head then return ids_of(members) end
    from = string.format('(%03d', sub(head, 1, 3) + 1)
    local more = call('ZRANGEBYLEX', key, '[' .. head, from, 'LIMIT', 0, limit)
    for position, member in ipairs(more) do more[position] = sub(member, 4, 53) end
    members = merge_sorted(members, more, limit, false)
  end
end
